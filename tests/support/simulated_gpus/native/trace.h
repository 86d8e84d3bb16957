// What the simulated GPUs have been asked to do, and what they have been told to refuse.
#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

namespace simulated {

// Shared by all threads, since autograd runs a device's backward on a thread of its own.
struct Switches {
  std::atomic<bool> tracing{false};
  std::atomic<bool> capturing{false};
  std::atomic<bool> refuse_syncs{false};
  std::atomic<bool> refuse_float64{false};
};
inline Switches switches;

// One line per event: its kind, a space and a detail.
class EventLog {
 public:
  void add(const std::string& kind, const std::string& detail) {
    if (switches.tracing) {
      std::scoped_lock lock(mutex_);
      lines_ += kind + " " + detail + "\n";
    }
  }

  std::string take() {
    std::scoped_lock lock(mutex_);
    return std::exchange(lines_, "");
  }

 private:
  std::mutex mutex_;
  std::string lines_;
};
inline EventLog events;

// Called wherever a real host would wait for the device.
inline void host_waits(const std::string& reason) {
  TORCH_CHECK(!switches.capturing, "CUDA error: a capturing stream cannot be waited for: ", reason);
  TORCH_CHECK(!switches.refuse_syncs, "called a synchronizing CUDA operation: ", reason);
  events.add("sync", reason);
}

}  // namespace simulated
