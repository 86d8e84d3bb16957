"""Checked collectives for any value and shape, over NCCL, Gloo and shared memory."""
