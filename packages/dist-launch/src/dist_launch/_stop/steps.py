"""Count a rank's calls of `requested`, and find the one at which all ranks can stop.

A rank may make more calls than another in some loop, such as an evaluation. Their totals then no
longer mean the same step. So the ranks are lined up at a recent call that all of them have made:
the nth from one place in the program.
"""

import hashlib
import os
import traceback
from collections import Counter, deque
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

_KEPT = 16  # stretches: a rank may be so many behind another


class Stretch(NamedTuple):
    """Calls in a row from one place: its `first` to `last`, after `others` from elsewhere."""

    place: str
    first: int
    last: int
    others: int


class Steps:
    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[object] = Counter()
        self._starts: deque[tuple[tuple[tuple[str, int], ...], int, int]] = deque(maxlen=_KEPT)

    def count(self, frame: FrameType) -> None:
        """The place is the whole stack, since the calls may all go through one helper."""
        place = tuple([(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)])
        if not self._starts or self._starts[-1][0] != place:
            self._starts.append((place, self._counts[place], self.total))
        self._counts[place] += 1
        self.total += 1

    def stretches(self) -> list[Stretch]:
        ends = [*(total for _, _, total in self._starts), self.total][1:]
        return [
            Stretch(_name(place), before + 1, before + end - total, total - before)
            for (place, before, total), end in zip(self._starts, ends, strict=False)
        ]


def _name(place: Sequence[tuple[str, int]]) -> str:
    """Without folders, which may differ between hosts."""
    lines = [(os.path.basename(path), line) for path, line in place]
    return hashlib.blake2b(repr(lines).encode(), digest_size=6).hexdigest()


def stopping_calls(totals: Sequence[int], histories: Sequence[Sequence[Stretch]]) -> list[int]:
    """For each rank, the number of its call that follows the furthest rank's latest."""
    offsets = _offsets(histories)
    furthest = max(total - offset for total, offset in zip(totals, offsets, strict=True))
    return [furthest + offset + 1 for offset in offsets]


def _offsets(histories: Sequence[Sequence[Stretch]]) -> list[int]:
    """Each rank's calls from other places, up to a call that they share; or else zeros."""
    for place in dict.fromkeys(stretch.place for stretch in reversed(histories[0])):
        number = min(max((s.last for s in h if s.place == place), default=0) for h in histories)
        found = [_others_before(history, place, number) for history in histories]
        if None not in found:
            return [others or 0 for others in found]
    return [0] * len(histories)


def _others_before(history: Sequence[Stretch], place: str, number: int) -> int | None:
    return next(
        (s.others for s in history if s.place == place and s.first <= number <= s.last), None
    )
