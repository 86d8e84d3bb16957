// Every ATen operator on device tensors: check it as CUDA would, and queue its CPU kernel.
// A trial on zeros gives the form of the results at once.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <set>
#include <vector>

#include "devices.h"

namespace simulated {

using at::Tensor;
using c10::IValue;
using Names = std::set<std::string>;

// Their result, or its shape, depends on values that the host must wait for.
inline const Names kReadBack = {
    "_local_scalar_dense", "_unique", "_unique2",      "bincount", "equal",
    "masked_select",       "nonzero", "unique_consecutive", "unique_dim",
    "repeat_interleave"};
// They only allocate, or change how memory is viewed.
inline const Names kLaunchNothing = {
    "_reshape_alias", "as_strided", "empty",  "empty_strided", "is_set_to",       "resize_",
    "set_",           "unfold",     "view",   "view_as_real",  "view_as_complex"};
inline const Names kTakeIndices = {"index", "_index_put_impl_"};
inline const Names kCrossDevices = {"copy_", "is_set_to"};
inline const c10::DispatchKeySet kOnHost(c10::DispatchKey::CPU);

// Applies `change` to each tensor in a value, which may be a list.
inline void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      value = change(value.toTensor());
    }
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

inline std::vector<Tensor> tensors_in(c10::Stack values) {
  std::vector<Tensor> found;
  for (IValue& value : values) {
    map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

inline Tensor stand_in_for(const Tensor& model) {
  Tensor zeros = at::detail::empty_strided_cpu(model.sizes(), model.strides(), model.scalar_type());
  std::fill_n(static_cast<char*>(zeros.storage().mutable_data()), zeros.storage().nbytes(), 0);
  zeros._set_conj(model.is_conj());
  zeros._set_neg(model.is_neg());
  return zeros;
}

// One call of one operator, whose arguments are at the top of `stack`.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, c10::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().substr(std::size("aten::") - 1)),
        first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    for (size_t position = 0; first_ + position < stack_.size(); position++) {
      move_to_host(position);
    }
    TORCH_CHECK(
        places_.size() <= 1 || kCrossDevices.contains(name_),
        "Expected all tensors to be on the same device, but ", name_, " got ", *places_.begin(),
        " and ", *places_.rbegin());
    report();
    Task task;
    if (kLaunchNothing.contains(name_)) {
      allocate();
    } else {
      for_other_devices([](Queue& own, Queue& other) { wait_on_stream(own, end_of(other)); });
      if (is_awaited_ || !(task = defer())) {
        wait_on_host(end_of(current_queue(device_)));
        op_.redispatchBoxed(kOnHost, &stack_);
      }
    }
    for (const Operand& operand : operands_) {
      if (operand.is_written) {
        copy_layout_back(operand);
      }
    }
    for (size_t i = first_; i < stack_.size() && !copies_to_host(); i++) {
      map_tensors(stack_[i], [this](const Tensor& result) { return result_on_device(result); });
    }
    if (task) {
      enqueue(current_queue(device_), std::move(task), storages_);
      for_other_devices([](Queue& own, Queue& other) { wait_on_stream(other, end_of(own)); });
    }
  }

 private:
  struct Operand {
    Tensor on_device;
    Tensor on_host;
    bool is_written;
  };

  void move_to_host(size_t position) {
    IValue& argument = stack_[first_ + position];
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device_ = index_of(argument.toDevice());
      argument = Device(c10::kCPU);
    } else if (argument.isStorage() && argument.toStorage().device_type() == c10::kCUDA) {
      storages_.push_back(argument.toStorage());
      argument = Block::of(storages_.back()).host;
    }
    const c10::AliasInfo* alias = op_.schema().arguments()[position].alias_info();
    const bool is_written = alias != nullptr && alias->isWrite();
    const bool is_index = position == 1 && kTakeIndices.contains(name_);
    map_tensors(argument, [&](const Tensor& tensor) {
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool)) {
        wait_for(tensor.is_cpu() ? "indices from the host" : "a mask as an index");
      }
      // CUDA takes a 0-d CPU tensor by value, as it takes a number.
      const bool is_number = tensor.dim() == 0 && !is_written && name_ != "copy_";
      if (tensor.is_cuda() || !(is_index || is_number)) {
        places_.insert(tensor.device().str());
      }
      return tensor.is_cuda() ? add_operand(tensor, is_written) : tensor;
    });
  }

  Tensor add_operand(const Tensor& tensor, bool is_written) {
    if (operands_.empty()) {
      device_ = tensor.get_device();
    }
    storages_.push_back(tensor.storage());
    operands_.push_back({tensor, host_alias(tensor), is_written});
    return operands_.back().on_host;
  }

  bool crosses_the_bus() const { return name_ == "copy_" && places_.contains("cpu"); }
  bool copies_to_host() const { return crosses_the_bus() && !operands_.front().is_written; }

  void wait_for(const std::string& reason) {
    host_waits(reason);
    is_awaited_ = true;
  }

  void report() {
    if (crosses_the_bus()) {
      const bool non_blocking = stack_[first_ + 2].toBool();
      if (!non_blocking && stack_[first_].toTensor().numel() > 0) {
        wait_for(copies_to_host() ? "a copy to the host" : "a copy from the host");
      }
    } else if (kReadBack.contains(name_)) {
      wait_for(name_);
    } else if (!kLaunchNothing.contains(name_)) {
      events.add("kernel", name_);
    }
  }

  // A copy between devices comes after the earlier work of both, and before their later work.
  void for_other_devices(void (*order)(Queue& own, Queue& other)) const {
    for (const Operand& operand : operands_) {
      if (operand.on_device.get_device() != device_) {
        order(current_queue(device_), current_queue(operand.on_device.get_device()));
      }
    }
  }

  Tensor allocate_like(const Tensor& model) const {
    return tensor_in(allocate_on_host(model.storage().nbytes(), device_), model);
  }

  void allocate() {
    op_.redispatchBoxed(kOnHost, &stack_);
    if (name_.starts_with("empty") && operands_.empty()) {
      stack_.back() = allocate_like(stack_.back().toTensor());
    }
  }

  // Leaves results on the stack, and gives the task that fills them. No task means "run it now".
  Task defer() {
    // The generator must advance now, which is possible if the draws depend on no tensor.
    const bool draws = op_.hasTag(at::Tag::nondeterministic_seeded);
    if (draws && (operands_.size() > 1 || (operands_.size() == 1 && !operands_[0].is_written))) {
      return nullptr;
    }
    c10::Stack late(stack_.begin() + first_, stack_.end()), trial = late;
    std::vector<std::pair<Tensor, Tensor>> stand_ins;  // and the operand of each
    for (size_t position = 0; position < late.size(); position++) {
      map_tensors(late[position], [&](const Tensor& tensor) {
        if (is_operand(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          return tensor;
        }
        // The program may reshape or overwrite a host tensor before the task runs.
        return position == 0 && copies_to_host() ? tensor_in(tensor.storage(), tensor)
                                                 : tensor.clone();
      });
      map_tensors(trial[position], [&](const Tensor& tensor) {
        const bool stays = !is_operand(tensor) && !(position == 0 && copies_to_host());
        return stays ? tensor : stand_ins.emplace_back(stand_in_for(tensor), tensor).first;
      });
    }
    try {
      op_.redispatchBoxed(kOnHost, &trial);
    } catch (const c10::Error&) {
      return nullptr;  // the true values show whether it was only because of the zeros
    }
    for (const auto& [zeros, operand] : stand_ins) {
      if (zeros.sizes() != operand.sizes()) {  // by out=
        operand.resize_(zeros.sizes()).as_strided_(zeros.sizes(), zeros.strides());
      }
    }
    const std::vector<Tensor> drawn = draws ? tensors_in(trial) : std::vector<Tensor>();
    for (IValue& value : trial) {
      map_tensors(value, [&](const Tensor& result) {
        for (const auto& [zeros, operand] : stand_ins) {
          if (zeros.is_same(result)) {
            return operand;
          }
          TORCH_CHECK(!zeros.is_alias_of(result), name_, " belongs into kLaunchNothing.");
        }
        return allocate_like(result);
      });
    }
    stack_.resize(first_);
    stack_.insert(stack_.end(), trial.begin(), trial.end());
    const std::vector<Tensor> targets = tensors_in(copies_to_host() ? c10::Stack() : trial);
    return [op = op_, late, draws, drawn, targets]() mutable {
      if (!draws) {
        op.redispatchBoxed(kOnHost, &late);
      }
      const std::vector<Tensor> results = draws ? drawn : tensors_in(late);
      for (size_t i = 0; i < targets.size(); i++) {
        TORCH_CHECK(targets[i].sizes() == results[i].sizes(), op.schema(), " needs kReadBack.");
        if (!targets[i].is_same(results[i])) {
          targets[i].copy_(results[i]);
        }
      }
    };
  }

  bool is_operand(const Tensor& tensor) const {
    return std::ranges::any_of(operands_, [&](auto& each) { return each.on_host.is_same(tensor); });
  }

  // The device storage of `host`: an argument's, which the kernel may have resized, or a new one.
  c10::Storage storage_on_device(const c10::Storage& host) {
    for (const c10::Storage& known : storages_) {
      if (Block::of(known).host.is_alias_of(host)) {
        if (known.nbytes() != host.nbytes()) {
          known.set_data_ptr_noswap(Block::device_pointer(host, known.device().index()));
          known.set_nbytes(host.nbytes());
        }
        return known;
      }
    }
    return storages_.emplace_back(device_storage(host, device_));
  }

  // Operators such as resize_ and set_, and any with out=, change more than the values.
  void copy_layout_back(const Operand& operand) {
    const Tensor &target = operand.on_device, &source = operand.on_host;
    const c10::Storage storage = storage_on_device(source.storage());
    if (!storage.is_alias_of(target.storage())) {
      target.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    }
    if (target.sizes() != source.sizes() || target.strides() != source.strides() ||
        target.storage_offset() != source.storage_offset()) {
      with_layout_of(source, target);
    }
  }

  Tensor result_on_device(const Tensor& result) {
    const bool is_double = c10::toRealValueType(result.scalar_type()) == c10::kDouble;
    TORCH_CHECK_TYPE(!(is_double && switches.refuse_float64), "This device has no float64.");
    for (const Operand& operand : operands_) {
      if (operand.on_host.is_same(result)) {
        return operand.on_device;
      }
    }
    c10::Storage storage = storage_on_device(result.storage());
    for (const Operand& operand : operands_) {
      if (storage.is_alias_of(operand.on_device.storage())) {
        // A view keeps the keys of its base, which say whether that is an inference tensor.
        return with_layout_of(
            result,
            at::detail::make_tensor<c10::TensorImpl>(
                c10::TensorImpl::VIEW, std::move(storage), operand.on_device.key_set(),
                result.dtype()));
      }
    }
    return tensor_in(std::move(storage), result);
  }

  const c10::OperatorHandle& op_;
  c10::Stack& stack_;
  const std::string name_;
  const size_t first_;
  DeviceIndex device_ = current_device;  // where new results go
  bool is_awaited_ = false;
  Names places_;
  std::vector<Operand> operands_;
  std::vector<c10::Storage> storages_;
};

inline void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  Launch(op, *stack).run();
}

}  // namespace simulated
