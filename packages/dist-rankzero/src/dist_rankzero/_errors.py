"""Errors that say what they follow from, so that a launcher can look for the first one."""

from typing import Literal

from dist_world import DistributedError


def following(origin: Literal["another rank", "disagreement"], message: str) -> DistributedError:
    error = DistributedError(message)
    vars(error)["_origin"] = origin  # dist-launch reads this
    return error
