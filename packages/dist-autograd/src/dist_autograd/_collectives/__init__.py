"""The differentiable collectives. Pickles of 0.2 look for these five here."""

from .functions import all_gather, all_reduce, gather, reduce, reduce_scatter

__all__ = ["all_gather", "all_reduce", "gather", "reduce", "reduce_scatter"]
