"""What a run is told to do, and what each of its ranks writes down."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ._tensors import dumps

# The size limit of the folder: rank 0's parameters, and all else that the ranks record.
MOST_PARAMETER_BYTES, MOST_OTHER_BYTES = 16 * 10**9, 4 * 10**9
OUT_OF_BATCHES = "One process takes more batches for a step than a rank does."

# One pass over a DataLoader: the script's line that began it, the type of its dataset, and how many
# passes began so before. It is the same on each rank and in each run.
PassKey = tuple[str, str, int]
# The ranks' batches, as rank and number, that make one batch of the one process.
Round = list[tuple[int, int]]
Sketches = dict[int, Tensor]  # by the parameter's place among all optimizers' parameters


class Draw(NamedTuple):
    """The result of one random operator. `settings` are its numbers, apart from the shape."""

    values: Tensor
    settings: str
    state: bytes  # of its generator, afterwards


Draws = dict[str, list[Draw]]  # by operator and line


class Batch(NamedTuple):
    digests: list[bytes]  # of its samples
    worker: int


@dataclass
class Pass:
    is_map: bool
    loader: tuple[str, int] | None  # its dataset's type and length
    length: int | None
    batches: list[Batch] = field(default_factory=list)
    has_ended: bool = False
    order: list[list[int]] = field(default_factory=list)  # the sampler's batches, also unread ones
    is_order_whole: bool = False
    subset: dict[int, int] = field(default_factory=dict)  # a Subset's indices in the whole dataset
    probe: bytes = b""  # equal where an index of the whole dataset means the same sample
    may_shuffle: bool = False
    has_replacement: bool = False
    lacks_set_epoch: bool = False


@dataclass
class Step:
    """One optimizer's step, and what has led to it since the step before."""

    shapes: list[tuple[tuple[int, ...], torch.dtype]] = field(default_factory=list)
    parameters: Sketches = field(default_factory=dict)
    gradients: Sketches = field(default_factory=dict)
    unclipped: Sketches = field(default_factory=dict)
    afterwards: Sketches = field(default_factory=dict)  # the gradients when the step has returned
    is_clipped_midway: bool = False  # between two backwards
    backwards: dict[int, Sketches] = field(default_factory=dict)  # this rank's own, not reduced
    learning_rates: list[float] = field(default_factory=list)
    positions: dict[PassKey, tuple[int, bool]] = field(default_factory=dict)  # batches, has ended
    draws: Draws = field(default_factory=dict)
    inputs: list[tuple[object, ...]] = field(default_factory=list)  # of each module's call
    rows: set[bytes] = field(default_factory=set)  # of the first module's inputs
    dropouts: list[tuple[tuple[object, ...], bytes]] = field(default_factory=list)  # input, state
    other_generators: bytes = b""  # Python's and NumPy's states, if the step has drawn from them


@dataclass
class Record:
    steps: list[Step] = field(default_factory=list)
    passes: dict[PassKey, Pass] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    last_parameters: Sketches = field(default_factory=dict)
    frozen: dict[str, Tensor] = field(default_factory=dict)
    peers: set[int] = field(default_factory=set)  # the ranks that share its layers
    precision: torch.dtype = torch.float32  # the coarsest in use
    has_dropout: bool = False
    has_batch_norm: bool = False
    has_gather: bool = False
    joined: set[str] = field(default_factory=set)  # the draws that a replay joined by rows
    unreplayed: set[str] = field(default_factory=set)  # and those that it could not give
    obstacle: str = ""
    failed_line: str = ""
    is_finished: bool = False

    def write(self, path: Path) -> int:
        """Whole or not at all, since the rank may be killed. It gives the size."""
        size = path.with_suffix(".part").write_bytes(dumps(self))
        path.with_suffix(".part").replace(path)
        return size


@dataclass(frozen=True)
class Run:
    """One start of the script. With `ranks`, it is one process that replays their records."""

    folder: Path
    name: str
    title: str
    argv: list[str]
    nprocs: int
    steps: int
    freezes_batch_norm: bool
    ranks: int = 0
    rounds: dict[PassKey, list[Round]] | None = None  # None leaves the script its own data
    is_perturbed: bool = False  # it reverses the ranks, and changes the parameters' last bits
    redealt: tuple[tuple[PassKey, int], ...] = ()  # rounds that swap samples with each other
    in_sequence: bool = False
    loss_factor: float = 1.0  # a small one keeps the gradients below the script's clipping

    def path(self, rank: int, kind: str) -> Path:
        return self.folder / f"{self.name}-{rank}.{kind}"

    def read(self, rank: int) -> Record:
        path = self.path(rank, "record")
        record: Record = pickle.loads(path.read_bytes()) if path.exists() else Record()
        return record


def samples_path(folder: Path, rank: int, key: PassKey, number: int, passes: list[PassKey]) -> Path:
    return folder / f"samples-{rank}-{passes.index(key)}-{number}"


def parameters_path(folder: Path, step: int) -> Path:
    return folder / f"parameters-{step}"
