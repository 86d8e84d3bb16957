"""Tell whether the ranks run the same layer, when layers have no name and look alike."""

import itertools
from collections.abc import Sequence

from dist_collectives import MismatchError

_numbers = itertools.count()
_latest = -1
_UNPAIRED = -1


class LayerIdentity:
    """Layers that have run together take one name. Before that, only their order can tell.

    The order counts only if all ranks have made as many layers. A rank may have made more for a
    model of its own, and then the layers that meet first are taken to belong together.
    """

    def __init__(self) -> None:
        global _latest
        self._number = _latest = next(_numbers)
        self._name = _UNPAIRED

    def facts(self) -> tuple[int, int, int]:
        return self._name, self._number, _latest

    def compare(self, names: Sequence[int], numbers: Sequence[int], made: Sequence[int]) -> None:
        """With every rank's `facts`, so that all decide alike."""
        if len(names) == 1:
            return
        is_paired = _UNPAIRED not in names
        marks = names if is_paired else numbers
        if len(set(marks)) > 1 and (is_paired or len(set(made)) == 1):
            raise MismatchError(
                f"The ranks run different SyncBatchNorm layers: by rank, those that were made as "
                f"number {list(marks[:16])}. Make every rank run the same layers in the same "
                "order, and draw any choice among layers with one seed on all ranks."
            )
        self._name = marks[0]
