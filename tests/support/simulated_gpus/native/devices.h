// What torch asks of a device type.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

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

struct Event {
  Mark mark;
  int polls = 0;
};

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
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made{0};
    return stream(device, 1 + made++ % kPooledStreams);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& on) const override {
    record_stream(pointer, on);
  }

  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event{end_of(queue_of(on))}));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& waiting) const override {
    wait_on_stream(queue_of(waiting), static_cast<Event*>(event)->mark);
  }
  bool queryEvent(void* event) const override {
    return poll(static_cast<Event*>(event)->mark, static_cast<Event*>(event)->polls);
  }
  bool queryStream(const Stream& asked) const override {
    return poll(end_of(queue_of(asked)), queue_of(asked).polls);
  }

  void synchronizeEvent(void* event) const override {
    host_waits("an event");
    wait_on_host(static_cast<Event*>(event)->mark);
  }
  void synchronizeStream(const Stream& awaited) const override {
    host_waits("a stream");
    wait_on_host(end_of(queue_of(awaited)));
  }
  void synchronizeDevice(DeviceIndex index) const override {
    host_waits("a device");
    wait_for_device(index);
  }

 private:
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }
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
