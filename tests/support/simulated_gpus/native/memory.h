// Device memory. A device storage owns a block of host memory, and shows an address that cannot be
// read. Tasks hold only the host memory, so a block can be freed and reused under them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "streams.h"

namespace simulated {

// Over all devices of this process.
inline std::atomic<int64_t> bytes_in_use{0};
inline std::atomic<int64_t> peak_bytes{0};
inline std::atomic<int64_t> bytes_on_device[kMostDevices];
// Blocks that were freed while a stream that the allocator would not wait for had work on them.
inline std::atomic<int64_t> early_frees{0};

// As in torch's caching allocator, a freed block goes to the next tensor of its stream at once.
inline auto& free_blocks = *new std::multimap<std::pair<Queue*, size_t>, c10::Storage>();
constexpr size_t kMostFreeBlocks = 1024, kLargestFreeBlock = 1 << 20;

// NaN as any float, and -1 as any integer.
inline void poison(const c10::Storage& host) {
  std::fill_n(static_cast<char*>(host.mutable_data()), host.nbytes(), 0xff);
}

inline c10::Storage allocate_on_host(size_t bytes, c10::DeviceIndex index) {
  Queue* queue = &current_queue(index);
  std::scoped_lock lock(scheduler.mutex);
  if (auto reused = free_blocks.extract({queue, bytes})) {
    return reused.mapped();
  }
  const c10::Storage host({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
  poison(host);
  return host;
}

class Block {
 public:
  const c10::Storage host;
  Order uses;                 // the last task of each queue that has it as an operand
  std::set<Queue*> recorded;  // by record_stream

  Block(c10::Storage memory, c10::DeviceIndex index)
      : host(std::move(memory)), bytes_(host.nbytes()), queue_(&current_queue(index)) {
    bytes_on_device[index] += bytes_;
    peak_bytes = std::max<int64_t>(peak_bytes, bytes_in_use += bytes_);
  }

  ~Block() {
    bytes_on_device[queue_->device] -= bytes_;
    bytes_in_use -= bytes_;
    if (bytes_ == 0 || bytes_ != host.nbytes()) {
      return;  // it was resized, and another block has the memory now
    }
    std::scoped_lock lock(scheduler.mutex);
    recorded.insert(queue_);
    early_frees += !std::ranges::all_of(uses, [this](auto& use) { return is_awaited(use); });
    if (recorded.size() == 1) {
      push(*queue_, [memory = host] { poison(memory); });
      if (bytes_ <= kLargestFreeBlock && free_blocks.size() < kMostFreeBlocks) {
        free_blocks.insert({{queue_, bytes_}, host});
      }
    }
  }

  static Block& of(const c10::Storage& on_device) {
    return *static_cast<Block*>(on_device.data_ptr().get_context());
  }

  // No process can map an address with this bit, so code that reads data_ptr() crashes.
  static c10::DataPtr device_pointer(const c10::Storage& host, c10::DeviceIndex index) {
    constexpr uintptr_t kUnmapped = uintptr_t{1} << 54;
    const auto address = reinterpret_cast<uintptr_t>(host.data());
    void* shown = address == 0 ? nullptr : reinterpret_cast<void*>(address | kUnmapped);
    auto release = [](void* block) { delete static_cast<Block*>(block); };
    return c10::DataPtr(shown, new Block(host, index), release, {c10::kCUDA, index});
  }

 private:
  bool is_awaited(const Order::value_type& use) const {
    return use.first->finished >= use.second || std::ranges::any_of(recorded, [&](Queue* queue) {
             return queue == use.first || queue->follows[use.first] >= use.second;
           });
  }

  size_t bytes_;
  Queue* queue_;
};

inline void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  Queue* queue = &queue_of(stream);
  std::scoped_lock lock(scheduler.mutex);
  static_cast<Block*>(pointer.get_context())->recorded.insert(queue);
}

// Queues work on these device storages.
inline void enqueue(Queue& queue, Task task, const std::vector<c10::Storage>& operands) {
  make_room(queue);
  std::scoped_lock lock(scheduler.mutex);
  const uint64_t position = push(queue, std::move(task));
  for (const c10::Storage& operand : operands) {
    Block::of(operand).uses[&queue] = position;
  }
}

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return Block::device_pointer(allocate_on_host(bytes, current_device), current_device);
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "The simulated GPUs have no copy-on-write storage.");
  }
};
inline DeviceAllocator device_allocator;

inline c10::Storage device_storage(const c10::Storage& host, c10::DeviceIndex index) {
  return c10::Storage(
      {}, host.nbytes(), Block::device_pointer(host, index), &device_allocator, true);
}

inline at::Tensor with_layout_of(const at::Tensor& model, at::Tensor tensor) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// A tensor that has the dtype and layout of `model`, in other memory.
inline at::Tensor tensor_in(c10::Storage storage, const at::Tensor& model) {
  const bool on_host = storage.device_type() == c10::kCPU;
  const c10::DispatchKeySet keys(on_host ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  return with_layout_of(
      model, at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype()));
}

// Gives a device tensor's storage another size, as FSDP does to free and restore parameters.
inline void resize_storage(const at::Tensor& on_device, int64_t bytes) {
  const c10::Storage& storage = on_device.storage();
  const c10::DeviceIndex index = on_device.get_device();
  const c10::Storage before = Block::of(storage).host, host = allocate_on_host(bytes, index);
  if (const size_t kept = std::min<size_t>(bytes, storage.nbytes())) {
    auto copy = [=] { std::memcpy(host.mutable_data(), before.data(), kept); };
    enqueue(current_queue(index), copy, {storage});
  }
  storage.set_data_ptr_noswap(Block::device_pointer(host, index));
  storage.set_nbytes(bytes);
}

// A CPU tensor that shares a device tensor's memory.
inline at::Tensor host_alias(const at::Tensor& on_device) {
  return tensor_in(Block::of(on_device.storage()).host, on_device);
}

}  // namespace simulated
