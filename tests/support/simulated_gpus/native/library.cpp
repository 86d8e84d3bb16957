// Registers the simulated GPUs with torch, and gives Python its way in.
#include <pthread.h>
#include <torch/library.h>

#include "nccl.h"

// torch looks these two up once, so the library must be loaded before torch is imported.
namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, simulated::Hooks)
}
namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simulated::NoTimer)
}

TORCH_LIBRARY(simulated_gpus, library) {
  library.def("host_alias", simulated::host_alias);
  // Unlike a synchronize, this is no wait of the program's.
  library.def("run_queued", [](const at::Tensor& on_device) {
    simulated::wait_on_host(simulated::end_of(simulated::current_queue(on_device.get_device())));
  });
  library.def("resize_storage", simulated::resize_storage);
}

using namespace simulated;

extern "C" {

// Call it after torch is imported, when all operators exist.
void register_devices() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new DeviceGuard());
  c10::SetAllocator(c10::kCUDA, &device_allocator);

  // Never freed, which would take the kernels away again.
  auto& kernels =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const std::string text = c10::toString(name);
    // The other operators are made of these. copy_ has one kernel for all devices.
    const bool is_basic =
        op && (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || text == "aten::copy_");
    if (is_basic && text.starts_with("aten::")) {
      kernels.impl(text.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
  kernels.impl("record_stream", [](Tensor& tensor, Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });

  // A forked DataLoader worker may free device tensors.
  auto unlock = [] { scheduler.mutex.unlock(); };
  pthread_atfork([] { scheduler.mutex.lock(); }, unlock, unlock);
}

// Under a key that no tensor has, since the kernel for CUDA is still needed to reach Gloo.
void register_nccl_operator(const char* name) {
  static auto& kernels =
      *new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::Lazy, __FILE__, __LINE__);
  kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<queue_nccl_call>());
}

int64_t get_address() { return nccl().address; }
int new_communicator(int rank) { return nccl().add(rank); }
void add_peer(int communicator, int64_t address, int its_number) {
  nccl()[communicator].peers.emplace_back(address, its_number);
}
void choose_communicator(int number) { chosen_communicator = number; }
void begin_batch() { open_batch = std::make_shared<Transfer>(); }
void end_batch() {
  if (const auto batch = std::exchange(open_batch, nullptr); !batch->calls.empty()) {
    nccl().enqueue(nccl()[chosen_communicator], batch);
  }
}

int get_device() { return current_device; }
void set_device(int index) { current_device = index; }

bool is_capturing() { return switches.capturing; }
void set_capturing(bool on) { switches.capturing = on; }
void set_tracing(bool on) { switches.tracing = on; }
void set_refuse_syncs(bool on) { switches.refuse_syncs = on; }
void set_refuse_float64(bool on) { switches.refuse_float64 = on; }

void add_event(const char* kind, const char* detail) { events.add(kind, detail); }
const char* take_events() {
  static std::string lines;
  lines = events.take();
  return lines.c_str();
}

int64_t get_bytes_in_use() { return bytes_in_use; }
int64_t get_bytes_on_device(int index) { return bytes_on_device[index]; }
int64_t take_early_frees() { return early_frees.exchange(0); }
int64_t get_peak_bytes() { return peak_bytes; }
void reset_peak_bytes() { peak_bytes = bytes_in_use.load(); }
}
