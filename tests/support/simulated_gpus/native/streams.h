// Streams are queues of tasks. A task runs only when something needs it: the host waits for it,
// polls it twice or has filled the queue, or another rank's NCCL call needs this rank's part.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "trace.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace simulated {

using Task = std::function<void()>;
struct Queue;
// For each queue, how many of its tasks come before something.
using Order = std::map<Queue*, uint64_t>;

struct Queue {
  c10::DeviceIndex device;
  std::deque<Task> tasks;
  uint64_t issued = 0, finished = 0;
  bool is_busy = false;
  Order follows;  // what its next task comes after, on other queues
  int polls = 0;
};

// A place in a queue, as an event records it.
struct Mark {
  Queue* queue = nullptr;
  uint64_t position = 0;
  Order follows;
};

constexpr size_t kQueueLength = 1024;  // about where a real launch blocks
constexpr int kMostDevices = 16, kPooledStreams = 32;

// Never freed, since threads may use it while the process exits.
struct Scheduler {
  std::mutex mutex;  // for all queues and blocks
  std::condition_variable progress;
  std::deque<Queue> queues;
  std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Queue*> by_stream;
  std::string failure;  // of a task, for the host's next wait
};
inline Scheduler& scheduler = *new Scheduler();

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kMostDevices];

inline Queue& new_queue(c10::DeviceIndex device) {
  std::scoped_lock lock(scheduler.mutex);
  return scheduler.queues.emplace_back(device);
}

inline Queue& queue_of(c10::DeviceIndex device, c10::StreamId stream) {
  std::scoped_lock lock(scheduler.mutex);
  Queue*& queue = scheduler.by_stream[{device, stream}];
  return *(queue = queue ? queue : &scheduler.queues.emplace_back(device));
}
inline Queue& queue_of(c10::Stream stream) { return queue_of(stream.device_index(), stream.id()); }
inline Queue& current_queue(c10::DeviceIndex device) {
  return queue_of(device, current_streams[device]);
}

// Gloo takes the GIL to note a call's stack, perhaps on the thread that this one waits for.
class WithoutGil {
 public:
  ~WithoutGil() {
    if (state_) {
      PyEval_RestoreThread(state_);
    }
  }

 private:
  void* state_ = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

inline void run_until(Queue& queue, uint64_t position) {
  const WithoutGil released;
  // The modes of the thread that happens to run a task must not reach it.
  const c10::NoGradGuard no_grad;
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  std::unique_lock lock(scheduler.mutex);
  while (queue.finished < position) {
    if (queue.is_busy) {
      scheduler.progress.wait(lock);
      continue;
    }
    Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    queue.is_busy = true;
    lock.unlock();
    std::string failure;
    try {
      task();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    task = nullptr;
    lock.lock();
    scheduler.failure = scheduler.failure.empty() ? failure : scheduler.failure;
    queue.is_busy = false;
    queue.finished++;
    scheduler.progress.notify_all();
  }
}

inline void run_in_background(Queue& queue, uint64_t position) {
  std::thread([&queue, position] { run_until(queue, position); }).detach();
}

// Gives the task's position. The caller holds the mutex.
inline uint64_t push(Queue& queue, Task task) {
  queue.tasks.push_back(std::move(task));
  return ++queue.issued;
}

inline Mark end_of(Queue& queue) {
  std::scoped_lock lock(scheduler.mutex);
  std::erase_if(queue.follows, [](auto& each) { return each.first->finished >= each.second; });
  return {&queue, queue.issued, queue.follows};
}

inline void make_room(Queue& queue) {
  if (const uint64_t issued = end_of(queue).position; issued > kQueueLength) {
    run_until(queue, issued - kQueueLength);
  }
}

inline void wait_on_stream(Queue& queue, const Mark& mark) {
  std::scoped_lock lock(scheduler.mutex);
  if (mark.queue != &queue && mark.queue->finished < mark.position) {
    push(queue, [other = mark.queue, position = mark.position] { run_until(*other, position); });
    Order learnt = mark.follows;
    learnt[mark.queue] = mark.position;
    for (const auto& [other, position] : learnt) {
      queue.follows[other] = std::max(queue.follows[other], position);
    }
  }
}

inline std::string take_failure() {
  std::scoped_lock lock(scheduler.mutex);
  return std::exchange(scheduler.failure, "");
}

inline void wait_on_host(const Mark& mark) {
  run_until(*mark.queue, mark.position);
  const std::string failure = take_failure();
  TORCH_CHECK(failure.empty(), "CUDA error: queued work has failed: ", failure);
}

inline void wait_for_device(c10::DeviceIndex device) {
  std::vector<Mark> ends;
  {
    std::scoped_lock lock(scheduler.mutex);
    for (Queue& queue : scheduler.queues) {
      if (queue.device == device) {
        ends.push_back({&queue, queue.issued, {}});
      }
    }
  }
  for (const Mark& end : ends) {
    wait_on_host(end);
  }
}

// Asking once starts nothing, but a host that asks again is waiting.
inline bool poll(const Mark& mark, int& polls) {
  TORCH_CHECK(!switches.capturing, "CUDA error: an event cannot be queried during a capture");
  std::scoped_lock lock(scheduler.mutex);
  const bool is_done = mark.queue->finished >= mark.position;
  polls = is_done ? 0 : polls + 1;
  if (polls == 2) {
    run_in_background(*mark.queue, mark.position);
  }
  return is_done;
}

}  // namespace simulated
