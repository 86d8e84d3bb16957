"""Find out by experiment why the ranks differ from one process.

Each method of `Diagnosis` tests one cause. It gives that cause with its evidence and its fix, or
None. Every rank makes the same experiments, since each decides by what all of them know.
"""

import functools
import itertools
import math

import dist_collectives

from .calls import global_batch_norm, global_counts, shifted_columns, without_dropout
from .comparison import Comparison, SingleRankRuns, list_ranks
from .runs import Run, Runner, distance, norm

_UNKNOWN = (
    "The checker cannot tell the cause: none of its experiments explains this. "
    "Check the terms of the loss one at a time."
)
_GLOBAL_MEAN = "Use dist_autograd.global_mean(total, count)."
_BATCH_NORM = "batch norm takes its statistics from each rank's own rows"
_SYNC = "Use dist_autograd.nn.convert_sync_batchnorm(model)."
_GATHER = "Use dist_autograd.all_gather, whose backward sums."


class Diagnosis:
    def __init__(self, runner: Runner, compare: Comparison, spread: Run, alone: Run) -> None:
        self.runner, self.compare, self.spread, self.alone = runner, compare, spread, alone
        self.lengths, self.size = runner.batches.lengths, runner.size
        self.single_ranks = SingleRankRuns(runner, compare)
        self.wrong = compare.gradients(spread.grads, alone.grads)
        self.same_loss = compare.same_loss(spread.loss, alone.losses[0])

    def cause(self) -> str:
        """The last line of the report. Causes that would spoil later experiments come first."""
        tests = [self.randomness, self.no_repeat, self.batch_norm, self.padding, self.no_one_batch]
        tests.append(self.unsynchronised)
        if any(self.lengths):
            tests += [self.label_offset, self.ragged_counts]
        if self.wrong:
            tests.append(self.factor)
        if self.wrong and any(self.lengths):
            tests += [self.ragged_weights, self.local_rows, self.lost_gradient]
        for test in tests:
            with self.runner.experiment():
                if found := test():
                    return f"Cause: {found}"
        if self.wrong and self.same_loss:
            return f"The loss agrees, but its gradient does not. {_UNKNOWN}"
        return _UNKNOWN

    def randomness(self) -> str | None:
        runner, own = self.runner, self.alone.seen[0]
        alike = [(s.draws, s.generators) == (own.draws, own.generators) for s in self.spread.seen]
        if all(alike):
            return None
        calls = sorted({name for s in [own, *self.spread.seen] for name, _ in s.draws})
        if alike[0]:  # perhaps the first rank draws for all
            repairs = [runner.other_numbers(calls)] if runner.rank else []
            if not self._changes(runner.on_ranks(*repairs)):
                return None
        with self.runner.experiment():
            calm = self.runner.on_one_process(without_dropout)
            if not self.compare.agree(calm, self.alone):
                rest = self._rest(self.runner.on_ranks(without_dropout), calm)
                return (
                    "dropout, whose random masks differ between the ranks and one process. "
                    f"Without it {rest}. Turn it off for the check, as model.eval() does."
                )
        if self.compare.agree(runner.on_one_process(runner.other_numbers(calls)), self.alone):
            return None
        return (
            f"randomness{' in ' * bool(calls)}{', '.join(calls)}: other random numbers give one "
            "process another result, and the ranks do not draw the ones that it does. "
            "Turn it off for the check, or draw the numbers first and put them in the batch."
        )

    def no_repeat(self) -> str | None:
        again = self.runner.on_one_process()
        same_loss = self.compare.same_loss(again.losses[0], self.alone.losses[0])
        if (same_loss or math.isnan(again.losses[0])) and self.compare.agree(again, self.alone):
            return None
        return (
            "the loss does not repeat. Two runs on one process differ, from the same model, batch "
            "and seeds, so it has a random generator or other state of its own. "
            "Turn that off for the check, or move it into the model."
        )

    def batch_norm(self) -> str | None:
        calls = {seen.batch_norms for seen in self.spread.seen}
        if len(calls) > 1 or calls == {0}:
            return None
        shared = self.runner.on_ranks(global_batch_norm(self.runner.group))
        if not self._changes(shared):
            return None
        return f"{_BATCH_NORM}. With those of all ranks {self._rest(shared, self.alone)}. {_SYNC}"

    def padding(self) -> str | None:
        batches = self.runner.batches
        if not batches.padded:
            return None
        padded = self.runner.on_ranks(batch=batches.own_padded())
        if not self._changes(padded):
            return None
        return (
            f"the loss depends on the padding of {', '.join(batches.padded)}. With every rank "
            f"padded to one length {self._rest(padded, self.alone)}. Pass the values that the "
            'loss ignores, such as pad={"tokens": 1}, or mask the padding.'
        )

    def no_one_batch(self) -> str | None:
        first, *others = self.alone.losses
        draw_alike = len({seen.generators for seen in self.alone.seen}) == 1
        agree = all(self.compare.same_loss(first, other) for other in others)
        if draw_alike and math.isfinite(first) and not agree:
            return (
                "the loss uses something outside the model and the batch: acting as one process, "
                "each rank gets another value. Move it into one of them, and ask for the rank "
                "inside the loss."
            )
        if unequal := self.runner.batches.unequal:
            alike = self.runner.on_ranks(batch=self.runner.batches.own_with_first_constants())
            if self._changes(alike):
                return (
                    f"the loss uses {', '.join(unequal)}, which differs between the ranks and has "
                    "no rows to join. Give it one value for each row, or compute it in the loss."
                )
        return None

    def unsynchronised(self) -> str | None:
        wrong = {name for name, _ in self.compare.buffers(self.spread, self.alone)}
        if not wrong:
            return None
        own = None if self.runner.rank else self.spread.buffers
        first = self.spread._replace(
            buffers=dist_collectives.broadcast(own, group=self.runner.group)
        )
        names = wrong & {name for name, _ in self.compare.buffers(self.spread, first)}
        evidence = "The ranks end with different values"
        if not names:
            names = wrong - {
                name for name, _ in self.compare.buffers(self.spread, self.single_ranks.run)
            }
            evidence = "Each rank ends with the value that it would get by itself"
        if not names:
            return None
        for path, module in self.runner.model.named_modules():
            # A checkpoint or TorchScript has kept the experiment on batch norm from working.
            kind = getattr(module, "original_name", type(module).__name__)
            if kind.startswith("BatchNorm") and f"{path}.running_mean".lstrip(".") in names:
                return f"{_BATCH_NORM}, as the running means show. {_SYNC}"
        return (
            f"an unsynchronised buffer: {', '.join(sorted(names))}. {evidence}. Update it from "
            "all ranks' rows, through dist_autograd.all_gather or dist_autograd.all_reduce."
        )

    def label_offset(self) -> str | None:
        rank, total = self.runner.rank, sum(self.lengths)
        rows, start = self.lengths[rank], sum(self.lengths[:rank])
        if not any(width % total == 0 for s in self.spread.seen for _, width in s.matrices):
            return None
        guesses = {"start at 0": 0, "start at rank * len(batch)": rank * rows}
        for is_late, views, habit in itertools.product((False, True), (1, 2), guesses):
            shift = shifted_columns(rows, total, start - guesses[habit], views, is_late)
            run = self.runner.on_ranks(shift)
            if not self._changes(run):
                continue
            if self._explains(run) or self._explains(
                self.runner.on_ranks(shift, global_counts(self._counts))
            ):
                return (
                    f"a wrong label offset. The loss takes a rank's own rows to {habit} among "
                    f"all rows. With them moved there {self._rest(run, self.alone)}. "
                    "Offset the labels by dist_autograd.batch_span(len(batch)).start."
                )
        return None

    def ragged_counts(self) -> str | None:
        unequal = [each for each in self._counts if len(set(each)) > 1]
        if not unequal:
            return None
        run = self.runner.on_ranks(global_counts(self._counts))
        empty = sorted({rank for each in unequal for rank, n in enumerate(each) if n == 0})
        if empty and math.isfinite(norm(run.grads)) and not math.isfinite(norm(self.spread.grads)):
            return (
                f"a mean over nothing on {list_ranks(empty)}, so the gradient is not finite. With "
                f"the count of all ranks {self._rest(run, self.alone)}. {_GLOBAL_MEAN}"
            )
        if not self._explains(run):
            return None
        return self._ragged_means("With each mean divided by the count of all ranks")

    def ragged_weights(self) -> str | None:
        """This finds the means that `ragged_counts` does not see, if no rank needs another."""
        usual = [[1 / self.size] * self.size, [1.0] * self.size, self.single_ranks.row_shares]
        if not any(self.single_ranks.is_mix(self.spread, weights) for weights in usual):
            return None
        for weights in (self.single_ranks.row_shares, self.single_ranks.fitted_weights(self.alone)):
            is_mean = math.isclose(sum(weights), 1, rel_tol=self.compare.rtol)
            is_ragged = max(weights) - min(weights) > self.compare.rtol / self.size
            if is_mean and is_ragged and self.single_ranks.is_mix(self.alone, weights):
                shares = ", ".join(f"{abs(weight):.3g}" for weight in weights)
                return self._ragged_means(f"With their losses weighted {shares}")
        return None

    def factor(self) -> str | None:
        size, loss, right = self.size, self.spread.loss, self.alone.losses[0]

        def scaled_by(factor: float) -> bool:
            close = functools.partial(math.isclose, rel_tol=self.compare.rtol * 2, abs_tol=1e-9)
            return all(g.is_multiple and close(g.factor, factor) for g in self.wrong)

        if scaled_by(0) and self.same_loss:
            return f"a detached gather: the loss is right, but passes no gradient. {_GATHER}"
        if scaled_by(1 / size) and self.same_loss and max(self.lengths) < sum(self.lengths):
            return self.lost_gradient() or (
                f"the loss is right, but the gradient is 1/{size} of the right one, so a backward "
                f"averages over the ranks, which DDP then does again. {_GATHER}"
            )
        if scaled_by(1 / size) and self.compare.same_loss(loss * size, right):
            return (
                f"the loss and its gradient are 1/{size} of the right ones: each rank has only its "
                "share of a sum, and DDP averages those. Add them with dist_autograd.all_reduce, "
                "and do not divide by the world size."
            )
        if size > 1 and scaled_by(size):
            return (
                f"the gradient is {size} times the right one, so the ranks are summed where they "
                'should be averaged. Use op="mean", and do not multiply by the world size.'
            )
        return None

    def local_rows(self) -> str | None:
        if self.same_loss and self.compare.rtol < 1e-2:  # in low precision, that may be chance
            return None
        if self._has_local_matrix() or (
            self.single_ranks.is_all_that_happens(self.spread)
            and self.single_ranks.rows_interact(self.alone)
        ):
            return (
                "a forgotten gather. On one process all rows affect one another, but here each "
                "rank uses only local rows. Pass them through dist_autograd.all_gather."
            )
        return None

    def lost_gradient(self) -> str | None:
        if not self.same_loss:
            return None
        if any(seen.sends_gradients for seen in self.spread.seen):
            # Run backward from one rank's loss only, and see if any other rank hears of it.
            is_source = self.runner.rank == self.lengths.index(max(self.lengths))
            heard = norm(self.runner.on_own_rank(weight=float(is_source)).grads) != 0
            if any(self.runner.share(heard and not is_source)):
                return None
        if self.single_ranks.is_all_that_happens(self.spread):
            return None
        return (
            'a detached gather, or grad="local". The loss is right and uses other ranks\' rows, '
            f"but their gradient does not go back to them. {_GATHER}"
        )

    def _ragged_means(self, experiment: str) -> str:
        least, most = min(self.lengths), max(self.lengths)
        rows = f"have {least} to {most} rows" if least < most else "average over different counts"
        return (
            f"a mean of ragged means: the ranks {rows}, and are not weighted by their counts. "
            f"{experiment} the difference is gone. {_GLOBAL_MEAN}"
        )

    def _rest(self, run: Run, right: Run) -> str:
        if self.compare.agree(run, right):
            return "the difference is gone"
        return "a difference remains, so check again after this fix"

    def _changes(self, run: Run) -> bool:
        """Whether an experiment has had an effect on the ranks. One NaN for another is none."""
        return math.isfinite(norm(run.grads)) and not self.compare.agree(run, self.spread)

    def _explains(self, run: Run) -> bool:
        """It must remove the error, and not just bring it under a loose tolerance."""
        before, after = (distance(each.grads, self.alone.grads) for each in (self.spread, run))
        is_closer = self.runner.share(not (self.wrong and after > before / 2))[0]
        return is_closer and self.compare.agree(run, self.alone)

    @property
    def _counts(self) -> list[list[float]]:
        """For each mean, what each rank divides by. A rank without rows may have clamped its 0."""
        counts = [seen.counts for seen in self.spread.seen]
        means = zip(*counts, strict=True) if len(set(map(len, counts))) == 1 else ()
        return [
            [
                n if rows or len(set(mean)) == 1 else 0
                for n, rows in zip(mean, self.lengths, strict=True)
            ]
            for mean in means
        ]

    def _has_local_matrix(self) -> bool:
        """Whether a product of all rows with all rows has only a rank's own on both sides."""
        total, rank = sum(self.lengths), self.lengths.index(max(self.lengths))
        rows, whole, own = self.lengths[rank], self.alone.seen[0], self.spread.seen[rank]
        return (rows < total and len(whole.matrices) == len(own.matrices)) and any(
            all(x * rows == y * total for x, y in zip(large, small, strict=True))
            for large, small in zip(whole.matrices, own.matrices, strict=True)
        )
