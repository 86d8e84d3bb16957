// Device memory. A device storage owns a host storage, and shows an address that cannot be read.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace simulated {

inline thread_local c10::DeviceIndex current_device = 0;

// Over all devices of this process.
inline std::atomic<int64_t> bytes_in_use{0};
inline std::atomic<int64_t> peak_bytes{0};
// By device index.
inline std::atomic<int64_t> bytes_on_device[128];

// The host memory behind one device allocation.
class Backing {
 public:
  Backing(c10::Storage host, c10::DeviceIndex index)
      : host_(std::move(host)), bytes_(host_.nbytes()), index_(index) {
    bytes_on_device[index_] += bytes_;
    const int64_t now = bytes_in_use += bytes_;
    if (now > peak_bytes) {
      peak_bytes = now;
    }
  }
  ~Backing() {
    bytes_on_device[index_] -= bytes_;
    bytes_in_use -= bytes_;
  }

  static const c10::Storage& of(const c10::Storage& on_device) {
    return static_cast<Backing*>(on_device.data_ptr().get_context())->host_;
  }

  // No process can map an address with this bit, so code that reads data_ptr() crashes.
  static c10::DataPtr device_pointer(const c10::Storage& host, c10::DeviceIndex index) {
    constexpr uintptr_t kUnmapped = uintptr_t{1} << 54;
    const auto address = reinterpret_cast<uintptr_t>(host.data());
    void* shown = address == 0 ? nullptr : reinterpret_cast<void*>(address | kUnmapped);
    auto release = [](void* backing) { delete static_cast<Backing*>(backing); };
    return c10::DataPtr(shown, new Backing(host, index), release, {c10::kCUDA, index});
  }

 private:
  c10::Storage host_;
  int64_t bytes_;
  c10::DeviceIndex index_;
};

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    return Backing::device_pointer(host, current_device);
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "The simulated GPUs have no copy-on-write storage.");
  }
};
inline DeviceAllocator device_allocator;

inline c10::Storage device_storage(const c10::Storage& host, c10::DeviceIndex index) {
  return c10::Storage(
      {}, host.nbytes(), Backing::device_pointer(host, index), &device_allocator, true);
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
  const c10::Storage host({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
  std::copy_n(
      static_cast<const char*>(Backing::of(storage).data()),
      std::min<size_t>(bytes, storage.nbytes()), static_cast<char*>(host.mutable_data()));
  storage.set_data_ptr_noswap(Backing::device_pointer(host, on_device.get_device()));
  storage.set_nbytes(bytes);
}

// A CPU tensor that shares a device tensor's memory.
inline at::Tensor host_alias(const at::Tensor& on_device) {
  return tensor_in(Backing::of(on_device.storage()), on_device);
}

}  // namespace simulated
