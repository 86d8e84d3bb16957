// What torch asks of a device type. Work is done at once, so each device needs only one stream.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "events.h"
#include "memory.h"

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

inline DeviceIndex device_count() {
  const char* setting = std::getenv("SIMULATED_GPUS");
  return setting ? std::atoi(setting) : 0;
}

inline DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

class DeviceGuard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }

  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = device.has_index() ? device.index() : current_device;
  }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_device, index_of(device)));
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, Device(c10::kCUDA, index_of(device)));
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream only) const override { return only; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }

  void synchronizeEvent(void*) const override { host_waits("an event"); }
  void synchronizeStream(const Stream&) const override { host_waits("a stream"); }
  void synchronizeDevice(DeviceIndex) const override { host_waits("a device"); }
};

class Hooks : public at::CUDAHooksInterface {
 public:
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}

  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return device_count() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  DeviceIndex current_device() const override { return simulated::current_device; }

  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

// DDP refuses a device type that has no timer.
class NoTimer : public c10d::Timer {
 public:
  explicit NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace simulated
