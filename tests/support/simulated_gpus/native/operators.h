// Every ATen operator on device tensors: check it as CUDA would, then run its CPU kernel.
#pragma once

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
    "masked_select",       "nonzero", "unique_consecutive", "unique_dim"};
// They only allocate, or change how memory is viewed.
inline const Names kLaunchNothing = {
    "_reshape_alias", "as_strided", "empty",  "empty_strided", "is_set_to",       "resize_",
    "set_",           "unfold",     "view",   "view_as_real",  "view_as_complex"};
inline const Names kTakeIndices = {"index", "_index_put_impl_"};
inline const Names kCrossDevices = {"copy_", "is_set_to"};

// Applies `change` to each tensor in a value, which may be a list.
inline void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      value = change(value.toTensor());
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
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
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    for (const Operand& operand : operands_) {
      if (operand.is_written) {
        copy_layout_back(operand);
      }
    }
    for (size_t i = first_; i < stack_.size() && !copies_to_host(); i++) {
      map_tensors(stack_[i], [this](const Tensor& result) { return result_on_device(result); });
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
      argument = Backing::of(storages_.back());
    }
    const c10::AliasInfo* alias = op_.schema().arguments()[position].alias_info();
    const bool is_written = alias != nullptr && alias->isWrite();
    const bool is_index = position == 1 && kTakeIndices.contains(name_);
    map_tensors(argument, [&](const Tensor& tensor) {
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool)) {
        host_waits(tensor.is_cpu() ? "indices from the host" : "a mask as an index");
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

  void report() const {
    if (crosses_the_bus()) {
      const bool non_blocking = stack_[first_ + 2].toBool();
      if (!non_blocking && stack_[first_].toTensor().numel() > 0) {
        host_waits(copies_to_host() ? "a copy to the host" : "a copy from the host");
      }
    } else if (kReadBack.contains(name_)) {
      host_waits(name_);
    } else if (!kLaunchNothing.contains(name_)) {
      events.add("kernel", name_);
    }
  }

  // The device storage of `host`: an argument's, which the kernel may have resized, or a new one.
  c10::Storage storage_on_device(const c10::Storage& host) {
    for (const c10::Storage& known : storages_) {
      if (Backing::of(known).is_alias_of(host)) {
        if (known.nbytes() != host.nbytes()) {
          known.set_data_ptr_noswap(Backing::device_pointer(host, known.device().index()));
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
  Names places_;
  std::vector<Operand> operands_;
  std::vector<c10::Storage> storages_;
};

inline void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  Launch(op, *stack).run();
}

}  // namespace simulated
