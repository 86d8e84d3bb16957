"""Does this script train on N ranks as it does on one? Run it both ways, and compare gradients."""

from ._api import compare
from ._report import Report

__all__ = ["Report", "compare"]
