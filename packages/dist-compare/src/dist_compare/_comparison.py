"""Record the ranks, replay them as one process, and judge."""

import dataclasses
import itertools
import math
import os
from typing import Any

import torch

from . import _dealing, _gradients, _runs
from ._data_faults import data_faults
from ._diagnosis import Diagnosis, is_clipped_by_hand, pairs_of
from ._gradients import Tolerance
from ._records import OUT_OF_BATCHES, Record, Run
from ._replicas import other_start, reduces_in_the_step, replica_faults
from ._report import CANNOT_TELL, DIFFERENT, SAME, Difference, Finding, Report, listed

_MOST_NOISE = 0.03  # with more, the tolerance would pass a gradient that is a quarter off
_OWN_DATA = "Give one process the same global batches through --one-process-args."
# Allowing one of these leaves the rest of the comparison whole.
_SEPARABLE = {"scale", "mean-of-means"}


class _CannotTell(Exception):
    """`is_final` is false where a fault that has been found may be what stops the replay."""

    def __init__(self, reason: str, output: str = "", is_final: bool = True) -> None:
        self.reason, self.output, self.is_final = reason, output, is_final


def _read_afterwards(records: list[Record]) -> None:
    """For an optimizer, or a hook of its step, that reduces the gradients."""
    for step in (step for record in records for step in record.steps):
        step.gradients, step.unclipped = step.afterwards, {}


class Comparison:
    def __init__(self, run: Run, own_argv: list[str], allowed: set[str], timeout: float) -> None:
        self._run, self._own_argv, self._allowed, self._timeout = run, own_argv, allowed, timeout
        self._report = Report(SAME, "", run.nprocs)
        self._numbers = itertools.count()
        self._alone: Record | None = None
        self._are_replicas, self._reads_afterwards = True, False

    def report(self) -> Report:
        self._ranks, failure, output = _runs.start(self._run, self._timeout)
        precisions = {record.precision for record in self._ranks}
        self._tolerance = Tolerance(max(precisions, key=lambda dtype: torch.finfo(dtype).eps))
        parted, found, obstacle = self._between_replicas(), [], None
        try:
            self._require_readable_steps(failure, output)
            found = self._with_one_process(parted)
        except _CannotTell as raised:
            obstacle = raised
        self._keep([*data_faults(self._ranks, self._alone), *parted * self._are_replicas, *found])
        self._give_verdict(obstacle)
        self._report.not_compared = self._not_compared()
        return self._report

    @property
    def needs_a_smaller_loss(self) -> bool:
        """A script's own clipping hides any factor. In float16, a smaller loss would underflow."""
        is_half = any(record.precision is torch.float16 for record in self._ranks)
        return self._alone is not None and is_clipped_by_hand(self._alone) and not is_half

    def _between_replicas(self) -> list[Finding]:
        """If the optimizer reduces the gradients, they are read after its step from here on."""
        # A reduction gives every rank the same bits. Only tensor parallelism computes copies apart.
        between = self._tolerance if self._ranks[0].peers else Tolerance(torch.float32)
        parted = replica_faults(self._ranks, between)
        if any(each.cause == "unreduced" for each in parted) and reduces_in_the_step(self._ranks):
            self._reads_afterwards = True
            _read_afterwards(self._ranks)
            self._are_replicas = not replica_faults(self._ranks, between)
            return []
        return parted

    def _require_readable_steps(self, failure: str, output: str) -> None:
        if failure:
            raise _CannotTell(failure, output)
        if not any(record.steps for record in self._ranks):
            raise _CannotTell(
                "The script took no step of a torch.optim optimizer. Pass the arguments that "
                "make it train.",
                _runs.last_output(self._run, 0),
            )
        if not self._are_replicas:
            raise _CannotTell(
                "The ranks step alike with different gradients, so their reduction cannot be "
                "read. If the optimizer reduces them, leave the result in each .grad. If not, "
                "make every rank treat its gradients alike."
            )

    def _keep(self, found: list[Finding]) -> None:
        report = self._report
        report.findings = [each for each in found if each.cause not in self._allowed]
        if any(each.cause == "repeated-samples" for each in report.findings):  # which explains it
            report.findings = [each for each in report.findings if each.cause != "statistics"]
        report.notes += [
            f"Allowed: {f.cause}. {f.evidence}" for f in found if f.cause in self._allowed
        ]

    def _give_verdict(self, obstacle: _CannotTell | None) -> None:
        report, argv = self._report, self._run.argv
        script = os.path.basename(argv[argv[0] == "-m"])
        claim = f"on {self._run.nprocs} ranks as it does on one process"
        report.verdict = f"SAME: {script} trains {claim}."
        if obstacle and (obstacle.is_final or not report.findings):
            report.verdict = f"CANNOT TELL whether {script} trains {claim}."
            report.status, report.reason = CANNOT_TELL, obstacle.reason
            report.output = obstacle.output
            report.largest_difference, report.differences, report.steps = None, [], 0
        elif report.findings:
            report.verdict = f"DIFFERENT: {script} does not train {claim}."
            report.status = DIFFERENT

    def _replay(self, title: str, deal: _dealing.Deal, **changes: Any) -> _runs.Outcome:
        run = dataclasses.replace(
            self._run,
            name=f"replay{next(self._numbers)}",
            title=title,
            argv=self._own_argv,
            nprocs=1,
            ranks=self._run.nprocs,
            rounds=deal.rounds,
            in_sequence=deal.in_sequence,
        )
        outcome = _runs.start(dataclasses.replace(run, **changes), self._timeout)
        if self._reads_afterwards:
            _read_afterwards(outcome.records)
        return outcome

    def _first_replay(self) -> tuple[Record, _dealing.Deal, int]:
        """The first deal under which one process has the ranks' samples, and for how many steps."""
        ranks = self._ranks
        if not all(record.steps for record in ranks):
            raise _CannotTell(
                "Not every rank takes optimizer steps. Make them all.", is_final=False
            )
        for deal in _dealing.deals(ranks):
            (alone,), failure, output = self._replay("one process", deal)
            self._require_whole_parameters(alone)
            steps = _dealing.matching_steps(ranks, alone, deal)
            if failure and failure != OUT_OF_BATCHES:
                raise _CannotTell(failure, output)
            if steps:
                self._alone = alone
                return alone, deal, steps
        raise _CannotTell(
            f"One process does not take its first step on the ranks' samples. {_OWN_DATA}",
            is_final=False,
        )

    def _require_whole_parameters(self, alone: Record) -> None:
        shapes = [
            [shape for shape, _ in r.steps[0].shapes] for r in [*self._ranks, alone] if r.steps
        ]
        if any(each != shapes[0] for each in shapes):
            self._are_replicas = False
            raise _CannotTell(
                "The ranks' optimizers do not have one process's parameters, so their shards "
                "cannot be read. That is so with FSDP1, DeepSpeed, pipeline stages and shards "
                "made by hand. Compare a layout that uses DDP, FSDP2 or DTensors."
            )

    def _with_one_process(self, parted: list[Finding]) -> list[Finding]:
        report, ranks, tolerance = self._report, self._ranks, self._tolerance
        alone, deal, report.steps = self._first_replay()
        steps, diagnosis = range(1, report.steps + 1), Diagnosis(ranks, alone, tolerance)

        pairs = {  # where each rank clips its own gradient, only the result can be compared
            step: pairs_of(ranks[0], alone, step)[-diagnosis.clips_before_reducing(step) :]
            for step in steps
        }

        def differing() -> dict[int, list[Difference]]:
            found: dict[int, list[Difference]] = {}
            for step, got, due in itertools.chain(*pairs.values()):
                if odd := _gradients.differences(got, due, tolerance, ranks[0].names, step):
                    found.setdefault(step, odd)
            return found

        shares = [max(_gradients.share_apart(p.got, p.due) for p in pairs[step]) for step in steps]
        report.largest_difference = max(shares)
        self._note_settings(alone)
        if differing():
            (perturbed,), failure, output = self._replay(
                "measuring the noise", deal, is_perturbed=True
            )
            if not perturbed.steps:
                raise _CannotTell(failure, output)
            tolerance.measure(alone.steps[: report.steps], perturbed.steps)
            self._require_little_noise(alone, deal)
        if not (by_step := differing()):
            if not any(_gradients.size(pairs[step][-1].due) > 0 for step in steps):
                raise _CannotTell(
                    "Every gradient is zero or not finite. Pass more --steps, or arguments that "
                    "make the script train.",
                    is_final=False,
                )
            self._note_accumulation(alone, deal)
            return []

        report.differences = by_step[min(by_step)]
        found = [] if parted else diagnosis.causes(max(by_step, key=lambda step: shares[step - 1]))
        self._require_the_same_draws(alone)
        if {each.cause for each in found} - _SEPARABLE or parted:  # those prove the same start
            self._require_the_same_start(alone, deal)
        causes = {each.cause for each in found + parted}
        if causes <= self._allowed:
            if causes - _SEPARABLE:
                raise _CannotTell(
                    f"The allowed cause {listed(sorted(causes))} changes the gradients, and "
                    "could hide another. Turn it off in the script.",
                    is_final=False,
                )
            report.differences = []
            others = [each for step in by_step for each in diagnosis.causes(step)]
            found += [each for each in others if each.cause not in self._allowed][:1]
        return [dataclasses.replace(each, step=min(by_step)) for each in found]

    def _require_little_noise(self, alone: Record, deal: _dealing.Deal) -> None:
        if self._tolerance.noise > _MOST_NOISE:
            self._require_the_same_draws(alone)
            self._require_the_same_start(alone, deal)
            raise _CannotTell(
                f"One process's own gradients change by {self._tolerance.noise:.0%} when its rows "
                "come in another order. Turn off whatever mixes rows, and any noise that does not "
                "have one row for each sample in the batch's order. Or try float32.",
                is_final=False,
            )

    def _require_the_same_draws(self, alone: Record) -> None:
        ranks, steps = self._ranks, range(self._report.steps)
        if alone.unreplayed:
            raise _CannotTell(
                f"The random draws of {listed(sorted(alone.unreplayed))} cannot be replayed: they "
                "are neither the same on all ranks nor one row for each sample. Turn them off, or "
                "if their size is a flag, set it through --one-process-args.",
                is_final=not _dealing.have_the_same_batches(ranks),
            )
        if any(len({r.steps[s].other_generators for r in [*ranks, alone]}) > 1 for s in steps):
            raise _CannotTell(
                "The step draws from Python's or NumPy's generator, which cannot be replayed. "
                "Draw from torch's, or turn that off."
            )

    def _require_the_same_start(self, alone: Record, deal: _dealing.Deal) -> None:
        """Gradients that differ are no fault if one process has had other inputs."""
        ranks, steps = self._ranks, range(self._report.steps)
        if odd := other_start(ranks[0], alone, len(steps)):
            raise _CannotTell(
                f"One process did not have the ranks' values of {listed(odd)}. Build the model "
                "from a fixed seed, and change it only in the optimizer's step.",
                is_final=False,
            )
        if not _dealing.pass_keys(ranks):
            rows = [{row for record in ranks for row in record.steps[s].rows} for s in steps]
            if not all(rows[s] and rows[s] == alone.steps[s].rows for s in steps):
                raise _CannotTell(
                    f"The script has no DataLoader, and one process's model did not get the ranks' "
                    f"rows. {_OWN_DATA}",
                    is_final=False,
                )
        elif alone.joined and deal.width == 1 and _dealing.have_the_same_batches(ranks):
            raise _CannotTell(
                f"All ranks read the same batches, so the rows of {listed(sorted(alone.joined))} "
                "cannot be matched with samples. Shard the data with a sampler.",
                is_final=False,
            )

    def _note_settings(self, alone: Record) -> None:
        first, notes = self._ranks[0], self._report.notes
        for number, (got, due) in enumerate(zip(first.steps, alone.steps, strict=False), start=1):
            rates = zip(got.learning_rates, due.learning_rates, strict=False)
            if odd := [(a, b) for a, b in rates if not math.isclose(a, b, rel_tol=1e-6)]:
                notes.append(
                    f"At step {number} the learning rate is {odd[0][0]:.3g} on the ranks, and "
                    f"{odd[0][1]:.3g} on one process."
                )
                break
        for (line, _, number), own in first.passes.items():
            if own.lacks_set_epoch and own.batches and not (number or own.has_ended):
                notes.append(
                    f"The sampler of the loader at {line} has had no set_epoch. Unless that comes "
                    "later, every epoch has the same order. Pass enough --steps to reach the next."
                )

    def _note_accumulation(self, alone: Record, deal: _dealing.Deal) -> None:
        """A fault that one process has too, and that is common enough for one more run."""
        batches = _dealing.accumulated(alone, self._report.steps)
        if (
            batches
            and deal.rounds
            and not (alone.joined or alone.unreplayed or self._ranks[0].steps[0].draws)
        ):
            (redealt,), _, _ = self._replay("other micro-batches", deal, redealt=batches)
            got, due = (
                record.steps[0].gradients if record.steps else {} for record in (redealt, alone)
            )
            if got and (share := _gradients.share_apart(got, due)) > 10 * self._tolerance.floor:
                self._report.notes.append(
                    f"On one process too, the gradient changes by {share:.1%} when a step's "
                    "samples are dealt to its micro-batches in another way. If the loss is a mean "
                    "of micro-batch means, divide each sum by the whole step's count instead."
                )

    def _not_compared(self) -> list[str]:
        first, steps = self._ranks[0], self._report.steps
        left = [f"steps after step {steps}" if steps else "any gradient with one process's"]
        if self._alone and is_clipped_by_hand(self._alone):
            left.append("the gradients before the script's own clipping")
        left += ["dropout, which was turned off"] * first.has_dropout
        left += ["batch norm's statistics, which were frozen"] * self._run.freezes_batch_norm
        passes = [each for each in first.passes.values() if each.batches]
        if passes and not any(key[2] for key in first.passes):
            left.append("the order of later epochs")
        if not all(each.is_map for each in passes):
            left.append("whether the ranks read all of a stream, and each sample once")
        if self._tolerance.floor > 1e-3:
            left.append("faults of up to a few percent, which only float32 would show")
        return [*left, "compiled kernels, buffers, optimizer state, evaluation and checkpoints"]
