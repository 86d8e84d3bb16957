"""Ways to move flat, contiguous tensors between the ranks of one group."""
