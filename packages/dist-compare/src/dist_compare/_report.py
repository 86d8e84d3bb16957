"""What a comparison found, and its text."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

SAME, DIFFERENT, CANNOT_TELL = range(3)
_WIDTH, _MOST_PARAMETERS = 100, 5

# Each cause by the name that `--allow` takes.
FIXES = {
    "repeated-samples": "Give each rank and each worker its own share of one order: use "
    "dist_world.BatchSampler, dist_world.shard or DistributedSampler, with one seed on all ranks.",
    "missing-samples": "Shard the data once, by the data-parallel rank and size. A trainer that "
    "prepares the loader shards it too.",
    "repeated-shuffle": "Call the sampler's set_epoch(epoch) before each epoch.",
    "same-noise": "Seed each rank differently once the model is built, as "
    "dist_world.seed_everything(seed, per_rank=True) does.",
    "replicas": "Start every rank from the same weights, and take the same steps with the same "
    "settings. Ranks of one tensor-parallel group also need the same data and seed.",
    "unreduced": "Reduce every gradient over all data-parallel ranks before the step. Make, move "
    "and unfreeze all parameters before you wrap them. Call the DDP wrapper and not its .module, "
    "and keep the last backward out of no_sync(). Under FSDP2, shard the root module too.",
    "scale": "DDP and FSDP2 average the gradients, so do not scale by the world size again, and "
    "divide a sum that you make yourself. dist_autograd.global_mean(total, count) gets it right. "
    "If the loss divides by a batch-size flag, give one process its own with --one-process-args.",
    "mean-of-means": "Divide each rank's sum by the count of all ranks, as "
    "dist_autograd.global_mean(total, count) does.",
    "gather": "Gather with a backward that sums over the ranks, as dist_autograd.all_gather does, "
    "and start each rank's labels where its rows start.",
    "batch-norm": "Use dist_autograd.nn.convert_sync_batchnorm(model). If it is meant, pass "
    "--allow batch-norm to compare the rest.",
    "statistics": "Compute whatever spans the batch, such as a count of tokens, a mean, a variance "
    "or the negatives of a contrastive loss, over all data-parallel ranks and no others. Give "
    "every rank the same terms of the loss, and labels that start where its rows start.",
    "clipping": "Clip once, after the reduction, by the norm of the whole model's gradient, as "
    "dist_autograd.clip_grad_norm_ does.",
}


@dataclass(frozen=True)
class Finding:
    """One cause, with what shows it."""

    cause: str
    evidence: str
    step: int | None = None
    parameters: Sequence[str] = ()
    fix: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fix", FIXES[self.cause])


@dataclass(frozen=True)
class Difference:
    """Of one parameter's gradient. The numbers are shares of one process's gradient's norm."""

    parameter: str
    step: int
    difference: float
    noise: float
    tolerance: float


@dataclass
class Report:
    """The result of `compare`. It is true only if the status is 0, and `str` gives its text.

    Attributes:
        status: 0 if the script trains as on one process, 1 if it does not, 2 if that is unknown.
        verdict: The same, as a sentence.
        nprocs: The number of ranks.
        steps: How many optimizer steps were compared.
        largest_difference: Over those steps, as a share of the whole gradient's norm.
        findings: Each has a `cause`, its `evidence`, a `fix`, and any `step` and `parameters`.
        differences: For the first step that differs, each `parameter` with its `step`,
            `difference`, `noise` and `tolerance`, the largest first. Steps count from 1.
        reason: With status 2, why, and what to try.
        notes: What is no fault of the ranks, but worth a look.
        not_compared: What this verdict says nothing about.
        output: The end of what the script printed, if it failed.
    """

    status: int
    verdict: str
    nprocs: int
    steps: int = 0
    largest_difference: float | None = None
    findings: list[Finding] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    output: str = ""

    def __bool__(self) -> bool:
        return self.status == SAME

    def __repr__(self) -> str:
        return str(self)  # which pytest shows for `assert compare(...)`

    def __str__(self) -> str:
        parts = [self.verdict]
        if self.reason:
            parts.append(_labelled("Reason", self.reason))
        if self.output:
            parts.append(textwrap.indent(self.output, "  | "))
        if self.differences:
            parts.append(self._table())
        elif self.largest_difference is not None:
            parts.append(
                f"In {self.steps} step{'s' * (self.steps != 1)}, the gradients differ by at most "
                f"{self.largest_difference:.1e} of their norm."
            )
        for each in self.findings:
            cause = _labelled("Cause", f"{each.cause}. {each.evidence}")
            parts.append(f"{cause}\n{_labelled('Fix', each.fix)}")
        last = [_labelled("Note", note) for note in self.notes]
        if self.not_compared:
            last.append(_labelled("Not compared", "; ".join(self.not_compared) + "."))
        return "\n\n".join(filter(None, [*parts, "\n".join(last)]))

    def _table(self) -> str:
        shown = self.differences[:_MOST_PARAMETERS]
        width = max(len("parameter"), *[len(each.parameter) for each in shown])
        lines = [
            f"The gradients first differ at step {shown[0].step}, by these shares of their norm:",
            f"  {'parameter':{width}}  difference    noise",
        ]
        lines += [f"  {d.parameter:{width}}  {d.difference:10.1e}  {d.noise:7.1e}" for d in shown]
        more = len(self.differences) - len(shown)
        return "\n".join(lines + [f"  and {more} more"] * bool(more))


def _labelled(label: str, text: str) -> str:
    return textwrap.fill(
        f"{label}: {text}",
        _WIDTH,
        subsequent_indent="  ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def listed(names: Sequence[object], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(map(str, names[:most])) + f" and {more} more" * (more > 0)


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One for each cause."""
    by_cause: dict[str, Finding] = {}
    for each in findings:
        by_cause.setdefault(each.cause, each)
    return list(by_cause.values())
