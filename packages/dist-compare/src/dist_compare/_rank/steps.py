"""Record each optimizer step. In a replay, also start each step from the ranks' parameters."""

import importlib
import importlib.util
import math
import pickle
import random
import sys
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._records import MOST_PARAMETER_BYTES, Draw, Sketches, Step, parameters_path
from .._tensors import digest, from_bytes, is_dtensor, sketch, to_bytes, whole
from .loaders import Loaders
from .modules import Modules
from .operators import Replayer, keep, unwatched
from .session import Session, leave, wrap

# One optimizer may step this many times for each step of another, as a GAN's critic does.
_MOST_STEPS_AHEAD = 6
_SECONDS_FOR_THE_OTHERS = 20


class Steps:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._modules = Modules(session, self._restore_if_due)
        self._loaders = Loaders(session, self._around_a_batch)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._counts = Counter[int]()  # by parameter
        self._depth = 0  # trainers and ZeRO call one optimizer's step in another's
        self._is_recorded = self._is_due = False
        self._unclipped: Sketches = {}  # by the parameter's id
        self._clipped_after: dict[int, int] = {}  # the number of backwards, likewise
        self._generators = b""
        self._replayer = self._new_replayer()
        wrap(Optimizer, "__init__", self._init)
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(torch.nn.utils, name, self._clip)
        if importlib.util.find_spec("dist_autograd"):
            ours = importlib.import_module("dist_autograd")
            if hasattr(ours, "clip_grad_norm_"):
                wrap(ours, "clip_grad_norm_", self._clip)

    def _init(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))
        self._session.has_begun = True
        self._restore()

    def _parameters(self) -> list[Tensor]:
        live = filter(None, [reference() for reference in self._optimizers])
        return list({id(p): p for optimizer in live for p in _own(optimizer)}.values())

    def on_draw(self, place: str, draw: Draw) -> None:
        if self._session.recorded and self._session.has_begun:
            self._replayer(place, draw)
        elif self._session.has_begun:
            keep(self._session.step.draws, place, draw)

    def _new_replayer(self) -> Replayer:
        session, number = self._session, len(self._session.record.steps)
        steps = [each.steps[number] for each in session.recorded if number < len(each.steps)]
        # Ranks of one tensor-parallel group have the same rows, and so rightly the same draws.
        distinct = {repr(step.inputs[:1]): step for step in steps[::-1]}.values()
        choices = [
            [step.draws for step in steps],
            [s.draws for s in steps if any(s is d for d in distinct)],
        ]
        if session.run.is_perturbed and session.run.rounds:
            choices = [each[::-1] for each in choices]
        return Replayer(choices, session.record, session.run.in_sequence)

    def _around_a_batch(self, is_over: bool) -> None:
        """Notice a draw from Python or NumPy between a batch and its step: it has no replay."""
        numpy = sys.modules.get("numpy.random")
        now = digest(pickle.dumps((random.getstate(), numpy and numpy.get_state())))
        if not is_over and self._generators not in (b"", now):
            self._session.step.other_generators = now
        self._generators = now

    def _clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide a wrong factor."""
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        step = self._session.step
        with unwatched():
            for parameter in given:
                before = self._clipped_after.get(id(parameter))
                gradient = getattr(parameter, "grad", None)
                if gradient is not None and before != self._modules.backwards:
                    step.is_clipped_midway |= before is not None
                    self._unclipped[id(parameter)] = sketch(gradient)
                    self._clipped_after[id(parameter)] = self._modules.backwards
        if isinstance(split := kwargs.get("split"), dict):  # which may hold the same generator
            kwargs["split"] = {k: given if v is parameters else v for k, v in split.items()}
        return original(given, *args, **kwargs)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if not any(reference() is optimizer for reference in self._optimizers):  # a copy
            self._optimizers.append(weakref.ref(optimizer))
        self._is_recorded = False
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._record(optimizer)
            return None

        def closure_then_record() -> Any:  # Lightning runs the backward in it
            loss = closure()
            if not self._is_recorded:
                self._record(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_record}

    def _record(self, optimizer: Optimizer) -> None:
        session, step, own = self._session, self._session.step, _own(optimizer)
        # torch.distributed.checkpoint makes an optimizer's state by a step like this.
        step.learning_rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        with unwatched():
            if not any(step.learning_rates) and not (step.inputs or step.backwards):
                return
            self._is_recorded = True
            self._around_a_batch(False)
            parameters = self._parameters()
            places = {id(parameter): at for at, parameter in enumerate(parameters)}
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            for parameter in own:
                at = places[id(parameter)]
                if parameter.grad is not None:
                    step.gradients[at] = sketch(parameter.grad) / float(
                        1 if scale is None else scale
                    )
                if id(parameter) in self._unclipped:
                    step.unclipped[at] = self._unclipped.pop(id(parameter))
                    del self._clipped_after[id(parameter)]
            self._counts.update(places[id(parameter)] for parameter in own)
            step.shapes = [(tuple(p.shape), p.dtype) for p in parameters]
            step.parameters = self._sketch_and_save(parameters)
            step.backwards = {
                key: self._modules.renumbered(each, parameters)
                for key, each in step.backwards.items()
            }
            step.positions = {
                k: (len(p.batches), p.has_ended) for k, p in session.record.passes.items()
            }
            self._name(parameters)

    def _sketch_and_save(self, parameters: Sequence[Tensor]) -> Sketches:
        session, sketches = self._session, {}
        number, size = len(session.record.steps), sum(p.numel() * p.itemsize for p in parameters)
        if size * max(number + 1, session.run.steps) > MOST_PARAMETER_BYTES:
            session.give_up(
                f"The parameters take {size / 1e9:.1f} GB at each step, and the records may take "
                f"{MOST_PARAMETER_BYTES / 1e9:g} GB. Pass fewer --steps, or make the model smaller."
            )
        for at, parameter in enumerate(parameters):
            sketches[at] = sketch(value := whole(parameter))
            if session.rank == 0 and not session.recorded:
                with parameters_path(session.run.folder, number).open("ab") as file:
                    file.write(to_bytes(value))
        return sketches

    def _name(self, parameters: Sequence[Tensor]) -> None:
        record, named = self._session.record, self._modules.named_parameters(parameters)
        names, trained = {id(p): name for name, p in named.items()}, set(map(id, parameters))
        record.names = [names.get(id(p), f"parameter {at}") for at, p in enumerate(parameters)]
        if not record.steps:
            record.frozen = {
                name: sketch(p)
                for name, p in named.items()
                if id(p) not in trained and not p.is_meta
            }
        if any(p.is_cuda for p in parameters) and record.precision is torch.float32:
            has_convolutions = (
                any(p.ndim > 2 for p in parameters) and torch.backends.cudnn.allow_tf32
            )
            if has_convolutions or torch.get_float32_matmul_precision() != "highest":
                record.precision = torch.float16  # TF32 has as many digits

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth or not self._is_recorded:
            return
        session, record = self._session, self._session.record
        parameters, step = self._parameters(), session.step
        with unwatched():
            kept = {at: parameters[at].grad for at in step.gradients}
            step.afterwards = {at: sketch(each) for at, each in kept.items() if each is not None}
        record.steps.append(step)
        session.step, self._generators = Step(), b""
        self._replayer = self._new_replayer()
        counts = [self._counts[at] for at in range(len(parameters))]
        session.show(f"step {len(record.steps)}")
        if session.recorded:
            is_last = len(record.steps) >= len(session.recorded[0].steps)
        else:
            steps = session.run.steps
            is_last = min(counts) >= steps or max(counts) >= _MOST_STEPS_AHEAD * steps
        if is_last:
            self._stop()
        session.save()
        self._restore()

    def _restore(self) -> None:
        """Now, and before the next forward, since the script may still load or change them."""
        self._is_due = True
        self._restore_if_due()
        self._is_due = True

    def _restore_if_due(self) -> None:
        session, number = self._session, len(self._session.record.steps)
        if not (self._is_due and session.recorded):
            return
        self._is_due = False
        shapes, generator = session.recorded[0].steps[number].shapes, torch.Generator()
        parameter: Any
        with unwatched(), parameters_path(session.run.folder, number).open("rb") as file:
            for parameter, (shape, dtype) in zip(self._parameters(), shapes, strict=False):
                target = parameter.to_local() if is_dtensor(parameter) else parameter
                if tuple(target.shape) != shape or target.is_meta:
                    return  # the comparison says so
                value = from_bytes(
                    file.read(math.prod(shape) * dtype.itemsize), dtype, shape, "cpu"
                )
                if session.run.is_perturbed:  # so that the last bits round another way
                    flips = torch.randint(-1, 2, shape, generator=generator, device="cpu")
                    value += value * flips * torch.finfo(torch.float32).eps
                target.data.copy_(value)  # unseen by a graph that has saved it

    def finish(self, has_failed: bool = False) -> None:
        self._loaders.finish()
        self._session.record.is_finished = not has_failed
        self._session.save()

    def _stop(self) -> NoReturn:
        run = self._session.run
        with unwatched():
            self._session.record.last_parameters = dict(enumerate(map(sketch, self._parameters())))
        self.finish()
        run.path(self._session.rank, "stopped").touch()
        deadline = time.monotonic() + _SECONDS_FOR_THE_OTHERS  # which are killed when one leaves
        while time.monotonic() < deadline:
            if all(run.path(rank, "stopped").exists() for rank in range(run.nprocs)):
                break
            time.sleep(0.01)
        leave()


def _own(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
