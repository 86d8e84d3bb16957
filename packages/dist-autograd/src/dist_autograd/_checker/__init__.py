"""The checker: runs of a loss on all ranks and on one process, and why they differ."""
