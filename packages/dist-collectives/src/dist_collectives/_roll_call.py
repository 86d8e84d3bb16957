"""Work out, through the group's store, who is absent and why a group has ended."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import ProcessGroup

from ._internals import Store, registered_store

T = TypeVar("T")

_PREFIX = "dist_collectives/"
_VERDICT = _PREFIX + "verdict"
_STORE_PATIENCE = 3.0


class RollCall:
    """It only improves messages, so a store that is gone or frozen is never an error."""

    def __init__(self, group: Callable[[], ProcessGroup | None], rank: int, size: int) -> None:
        self._group, self._rank, self._size = group, rank, size
        self._marked = 0

    def mark(self, number: int) -> None:
        """Say that this rank is waiting in call `number`."""
        if self._marked != number:
            self._marked = number
            self._ask(lambda store: store.set(f"{_PREFIX}at/{self._rank}", str(number)))

    def absent(self, number: int) -> list[int]:
        """The ranks that have not said that they reached call `number`."""

        def read(store: Store) -> list[int]:
            others = (rank for rank in range(self._size) if rank != self._rank)
            return [rank for rank in others if store.add(f"{_PREFIX}at/{rank}", 0) < number]

        return self._ask(read) or []

    def verdict(self) -> str | None:
        """Why another rank ended the group, if one has."""
        return self._ask(
            lambda store: store.get(_VERDICT).decode() if store.check([_VERDICT]) else None
        )

    def announce(self, verdict: str) -> None:
        """Leave the reason for the others, unless one is there already."""
        self._ask(lambda store: store.compare_set(_VERDICT, "", verdict))

    def reset(self) -> None:
        """Forget an earlier group of the same name, since a launcher's store outlives groups."""
        self._marked = 0
        self._ask(lambda store: store.delete_key(f"{_PREFIX}at/{self._rank}"))
        if self._rank == 0:
            self._ask(lambda store: store.delete_key(_VERDICT))

    def _ask(self, question: Callable[[Store], T]) -> T | None:
        group = self._group()
        store = registered_store(group) if group is not None else None
        if store is None:
            return None
        answers: list[T] = []

        def run() -> None:
            with contextlib.suppress(RuntimeError):
                answers.append(question(store))

        # The absent rank may be the one that hosts the store, and store calls have no timeout.
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(_STORE_PATIENCE)
        return answers[0] if answers else None
