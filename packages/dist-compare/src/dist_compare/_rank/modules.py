"""Watch the script's modules: their names, their inputs and this rank's own gradients.

It also turns off what no two runs could repeat, such as dropout.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

from .._records import Sketches
from .._tensors import digest, generator_state, is_dtensor, sketch, to_bytes
from .operators import unwatched
from .session import Session, wrap

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_MOST_BACKWARDS, _MOST_DROPOUTS = 64, 8
_LARGEST_LOSS_SCALE = 256.0
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_forward_module"}


class Modules:
    """`before_forward` is called before any module runs."""

    def __init__(self, session: Session, before_forward: Callable[[], None]) -> None:
        self._session, self._before_forward = session, before_forward
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._ran: set[int] = set()
        self._first: nn.Module | None = None
        # Each tensor that has our hook, with its place. FSDP2 swaps what is there.
        self._hooked: dict[int, tuple[Tensor, nn.Module, str]] = {}
        self.backwards = 0  # so far
        wrap(torch.autograd, "backward", self._backward)
        hooks.register_module_module_registration_hook(self._note_parent)
        hooks.register_module_forward_hook(self._after)
        wrap(nn.Module, "_call_impl", self._call)
        for name in _DROPOUTS.split():
            wrap(F, name, self._dropout)
        wrap(F, "scaled_dot_product_attention", self._attention)
        wrap(F, "batch_norm", self._batch_norm)
        wrap(torch.amp.grad_scaler.GradScaler, "__init__", _with_small_scale)

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.backwards += 1
        if (factor := self._session.run.loss_factor) != 1 and grad_tensors is None:
            grad_tensors = _pytree.tree_map(lambda loss: torch.full_like(loss, factor), tensors)
        return original(tensors, grad_tensors, *args, **kwargs)

    def _note_parent(self, parent: nn.Module, *_: object) -> None:
        self._known[id(parent)] = parent

    def _call(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Unlike a global hook, this sees the keywords too."""
        self._before_forward()
        self._known[id(module)] = module
        self._ran.add(id(module))
        session = self._session
        if isinstance(module, nn.RNNBase) and module.dropout:
            module.dropout, session.record.has_dropout = 0.0, True
        if isinstance(module, _BatchNorm) and session.run.freezes_batch_norm:
            _freeze(module)
        if torch.is_grad_enabled() and session.has_begun:
            tensors = [x for x in _pytree.tree_leaves((args, kwargs)) if _is_local(x)]
            with unwatched():
                if tensors and not session.step.inputs:
                    self._first = module
                session.step.inputs += [_summary(x) for x in tensors[:1]]
                if module is self._first and not session.record.passes:
                    rows = [row for x in tensors[:1] if x.ndim and not x.is_sparse for row in x]
                    session.step.rows.update(digest(to_bytes(row)) for row in rows)
        return original(module, *args, **kwargs)

    def _after(self, module: nn.Module, *_: object) -> None:
        """Global hooks run before FSDP2's, so the parameters are still gathered."""
        parameter: Any
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in self._hooked or not parameter.requires_grad:
                continue
            self._hooked[id(parameter)] = parameter, module, name
            if is_dtensor(parameter):
                with unwatched():
                    self._session.record.peers.update(parameter.device_mesh.mesh.flatten().tolist())
            elif parameter.is_leaf and not self._session.recorded:
                parameter.register_hook(functools.partial(self._on_gradient, id(parameter)))

    def _on_gradient(self, key: int, gradient: Tensor | None) -> None:
        backwards = self._session.step.backwards
        if gradient is not None and len(backwards) < _MOST_BACKWARDS:
            with unwatched():
                backwards.setdefault(torch._C._current_graph_task_id(), {})[key] = sketch(gradient)

    def renumbered(self, own: Sketches, parameters: Sequence[Tensor]) -> Sketches:
        """A backward's gradients, by their parameters' places in this list."""
        places = {id(parameter): at for at, parameter in enumerate(parameters)}
        now = {key: id(getattr(*self._hooked[key][1:], None)) for key in own}
        return {places[now[key]]: own[key] for key in own if now[key] in places}

    def _dropout(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        x, step = call.arguments["input"], self._session.step
        if call.arguments["training"] and call.arguments["p"]:
            self._session.record.has_dropout = True
            if _is_local(x) and len(step.dropouts) < _MOST_DROPOUTS:
                with unwatched():
                    step.dropouts.append((_summary(x), generator_state(x.device)))
        return x

    def _attention(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.record.has_dropout |= bool(kwargs.pop("dropout_p", 0) or any(args[4:5]))
        return original(*args[:4], *[0.0] * len(args[4:5]), *args[5:], **kwargs)

    def _batch_norm(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.record.has_batch_norm |= bool(kwargs.get("training") or any(args[5:6]))
        return original(*args, **kwargs)

    def named_parameters(self, trained: Sequence[Tensor]) -> dict[str, Tensor]:
        """Those of the outermost modules that have run. A DTensor only if its model is trained."""
        known, optimized = list(self._known.values()), set(map(id, trained))
        inner = {id(child) for module in known for child in module.children()}
        roots = [m for m in known if id(m) not in inner and self._ran & set(map(id, m.modules()))]
        roots = [root for root in roots if next(root.parameters(), None) is not None]
        taught = [root for root in roots if optimized & set(map(id, root.parameters()))]
        found: dict[str, Tensor] = {}
        for root in roots:
            is_trained, is_the_model = root in taught, taught == [root]
            while isinstance(root, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
                root = root.module
            prefix = "" if is_the_model else f"{type(root).__name__}."
            for path, parameter in root.named_parameters():
                name = prefix + ".".join(part for part in path.split(".") if part not in _WRAPPED)
                while found.get(name, parameter) is not parameter:
                    name += "'"
                if is_trained or not is_dtensor(parameter):
                    found[name] = parameter
        return found


def _is_local(x: object) -> bool:
    return isinstance(x, Tensor) and not is_dtensor(x)


def _summary(x: Tensor) -> tuple[object, ...]:
    """Enough to tell whether two ranks have the same tensor."""
    if x.is_nested or x.layout is not torch.strided or x.is_complex() or x.is_meta:
        return ()
    try:
        flat = x.detach().flatten().float()
        return tuple(x.shape), flat.sum().item(), flat[: len(flat) // 2].abs().sum().item()
    except RuntimeError:  # under vmap
        return ()


def _freeze(layer: Any) -> None:
    layer.training = False
    if layer.running_mean is None:
        like = torch.empty(()) if layer.weight is None else layer.weight
        layer.running_mean = like.detach().new_zeros(layer.num_features)
        layer.running_var = like.detach().new_ones(layer.num_features)


def _with_small_scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    """With the usual 65,536, the runs would overflow and skip different steps."""
    original(scaler, *args, **kwargs)
    if scaler.is_enabled():
        scaler._init_scale = min(scaler._init_scale, _LARGEST_LOSS_SCALE)
