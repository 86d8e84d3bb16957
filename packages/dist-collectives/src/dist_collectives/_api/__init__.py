"""The public functions: their signatures and docstrings, and little else."""
