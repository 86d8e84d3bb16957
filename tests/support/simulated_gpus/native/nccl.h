// An NCCL call: queued on its communicator's stream, and carried out by Gloo when that runs.
#pragma once

#include <c10/core/StreamGuard.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <random>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "operators.h"

namespace simulated {

// The n-th collective of a communicator, or the n-th message from one of its ranks to another.
struct CallNumber {
  int sender, receiver;  // -1 for a collective
  uint64_t count;
  auto operator<=>(const CallNumber&) const = default;
};

// "I have begun this call, so run your part." Each process has a socket for these.
struct Request {
  int communicator;
  CallNumber call;
};

inline sockaddr_un socket_name(int64_t address) {
  sockaddr_un name{AF_UNIX, {}};
  std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "simulated-gpus/%ld", address);
  return name;
}

// One collective, or a batch of sends and receives.
struct Transfer {
  std::vector<std::pair<c10::OperatorHandle, c10::Stack>> calls;
  std::vector<CallNumber> numbers;
  std::vector<Tensor> tensors;  // until it is queued
  std::vector<Tensor> inputs;   // as in nccl2, until it is awaited or seen to be complete
  Mark end;
  std::exception_ptr error;
};

struct Communicator {
  int rank;
  Queue& queue;
  std::vector<std::pair<int64_t, int>> peers;  // each rank's address, and its number for this
  std::map<std::pair<int, int>, uint64_t> counts;
  std::map<CallNumber, uint64_t> queued;  // with their positions
  std::set<CallNumber> requested;         // before they were queued
  std::deque<std::shared_ptr<Transfer>> in_flight;
};

class Nccl {
 public:
  const int64_t address = std::mt19937_64(std::random_device()())() >> 1;

  Nccl() {
    const sockaddr_un name = socket_name(address);
    TORCH_CHECK(bind(socket_, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0);
    std::thread([this] { serve(); }).detach();
  }

  int add(int rank) {
    Queue& queue = new_queue(current_device);
    std::scoped_lock lock(scheduler.mutex);
    communicators_.emplace_back(rank, queue);
    return communicators_.size() - 1;
  }

  Communicator& operator[](int number) {
    std::scoped_lock lock(scheduler.mutex);
    return communicators_[number];
  }

  void enqueue(Communicator& communicator, const std::shared_ptr<Transfer>& transfer) {
    Queue& queue = communicator.queue;
    const std::vector<Tensor> tensors = std::exchange(transfer->tensors, {});
    make_room(queue);
    wait_on_stream(queue, end_of(current_queue(tensors.front().get_device())));
    std::vector<std::vector<Tensor>> released;  // freed after the mutex
    std::scoped_lock lock(scheduler.mutex);
    queue.device = tensors.front().get_device();
    const uint64_t position =
        push(queue, [this, &communicator, transfer] { run(communicator, *transfer); });
    transfer->end = {&queue, position, queue.follows};
    for (const Tensor& tensor : tensors) {
      Block::of(tensor.storage()).uses[&queue] = position;
    }
    for (CallNumber& call : transfer->numbers) {
      call.count = ++communicator.counts[{call.sender, call.receiver}];
      communicator.queued[call] = position;
      if (communicator.requested.erase(call)) {
        run_in_background(queue, position);
      }
    }
    auto& in_flight = communicator.in_flight;
    for (in_flight.push_back(transfer); in_flight.front()->end.position <= queue.finished;) {
      released.push_back(std::move(in_flight.front()->inputs));
      in_flight.pop_front();
    }
  }

 private:
  void run(Communicator& communicator, Transfer& transfer) {
    for (const CallNumber& call : transfer.numbers) {
      request(communicator, call);
    }
    auto calls = std::move(transfer.calls);
    try {
      for (auto& [op, stack] : calls) {
        op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CUDA), &stack);
      }
      for (auto& [op, stack] : calls) {
        stack.back().toCustomClass<c10d::Work>()->wait();
      }
    } catch (...) {
      transfer.error = std::current_exception();
      throw;
    }
  }

  void request(Communicator& communicator, const CallNumber& call) {
    {
      std::scoped_lock lock(scheduler.mutex);
      communicator.queued.erase(call);
    }
    for (int rank = 0; rank < std::ssize(communicator.peers); rank++) {
      const bool takes_part = call.sender == -1 || rank == call.sender || rank == call.receiver;
      if (takes_part && rank != communicator.rank) {
        const sockaddr_un name = socket_name(communicator.peers[rank].first);
        const Request message{communicator.peers[rank].second, call};
        // If the peer has gone, Gloo will say so.
        sendto(
            socket_, &message, sizeof message, 0, reinterpret_cast<const sockaddr*>(&name),
            sizeof name);
      }
    }
  }

  void serve() {
    for (Request message;;) {
      if (recv(socket_, &message, sizeof message, 0) != sizeof message) {
        continue;
      }
      const CallNumber& call = message.call;
      std::scoped_lock lock(scheduler.mutex);
      Communicator& communicator = communicators_[message.communicator];
      if (communicator.counts[{call.sender, call.receiver}] < call.count) {
        communicator.requested.insert(call);
      } else if (const auto found = communicator.queued.extract(call)) {
        run_in_background(communicator.queue, found.mapped());
      }
    }
  }

  const int socket_ = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  std::deque<Communicator> communicators_;
};

// Made on first use, since a fork server must have no thread.
inline Nccl& nccl() {
  static Nccl& only = *new Nccl();
  return only;
}

class Work : public c10d::Work {
 public:
  Work(std::shared_ptr<Transfer> transfer, std::vector<Tensor> outputs, bool is_barrier)
      : transfer_(std::move(transfer)), outputs_(std::move(outputs)), is_barrier_(is_barrier) {}

  bool isCompleted() override { return poll(transfer_->end, polls_); }
  std::vector<Tensor> result() override { return outputs_; }
  void synchronize() override { wait(kNoTimeout); }

  // It orders only the current stream, and then lets go of the inputs.
  bool wait(std::chrono::milliseconds timeout) override {
    const Mark& end = transfer_->end;
    TORCH_CHECK(timeout == kNoTimeout, "NCCL would abort its communicator at this timeout.");
    if (is_barrier_) {
      run_until(*end.queue, end.position);
    }
    wait_on_stream(current_queue(end.queue->device), end);
    std::vector<Tensor> released;
    std::scoped_lock lock(scheduler.mutex);
    released.swap(transfer_->inputs);
    if (end.queue->finished >= end.position && transfer_->error) {
      scheduler.failure.clear();
      std::rethrow_exception(transfer_->error);
    }
    return true;
  }

  // Complete at once, with an event that whoever uses the value waits for.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const Device device(c10::kCUDA, transfer_->end.queue->device);
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector<Device>{device});
    const c10::StreamGuard guard(DeviceGuard().getNewStream(device, 0));
    wait_on_stream(current_queue(device.index()), transfer_->end);
    future->markCompleted(IValue(outputs_));
    return future;
  }

 private:
  std::shared_ptr<Transfer> transfer_;
  std::vector<Tensor> outputs_;
  bool is_barrier_;
  int polls_ = 0;
};

// Python sets the first before each call, and the second around a batch.
inline thread_local int chosen_communicator;
inline thread_local std::shared_ptr<Transfer> open_batch;

// The kernel of the c10d operators. Their outputs come first, and any other inputs second.
inline void queue_nccl_call(const c10::OperatorHandle& op, c10::Stack* stack) {
  Communicator& communicator = nccl()[chosen_communicator];
  const auto& schema = op.schema();
  c10::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const IValue first = arguments[0];
  std::vector<Tensor> tensors[2];
  for (int position : {0, 1}) {
    map_tensors(arguments[position], [&](const Tensor& tensor) {
      return host_alias(tensors[position].emplace_back(tensor));
    });
  }
  const bool sends = schema.name() == "c10d::send", receives = schema.name() == "c10d::recv_";
  const int own = communicator.rank, peer = sends || receives ? arguments[2].toInt() : -1;
  const auto async_op = schema.argumentIndexWithName("async_op");
  const bool is_blocking = async_op && !arguments[*async_op].toBool();

  const auto transfer = open_batch ? open_batch : std::make_shared<Transfer>();
  transfer->numbers.push_back({sends ? own : peer, receives ? own : peer, 0});
  for (const std::vector<Tensor>& each : tensors) {
    transfer->tensors.insert(transfer->tensors.end(), each.begin(), each.end());
  }
  if (!receives) {
    const std::vector<Tensor>& inputs = tensors[arguments[1].isList() || arguments[1].isTensor()];
    transfer->inputs.insert(transfer->inputs.end(), inputs.begin(), inputs.end());
  }
  transfer->calls.emplace_back(op, std::move(arguments));
  if (!open_batch) {
    nccl().enqueue(communicator, transfer);
  }

  const c10::intrusive_ptr<c10d::Work> work =
      c10::make_intrusive<Work>(transfer, tensors[0], schema.name() == "c10d::barrier");
  if (is_blocking) {
    work->wait();
  }
  if (schema.returns().size() == 2) {
    stack->push_back(first);
  }
  stack->emplace_back(work);
}

}  // namespace simulated
