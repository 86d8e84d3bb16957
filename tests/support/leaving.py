"""How tests and their scripts destroy their groups."""

import torch.distributed as dist

from dist_launch._torch_private import process_groups


def destroy_all_groups():
    """`destroy_process_group()`, which on torch 2.6 deadlocks now and then after a collective."""
    groups = process_groups()
    dist.destroy_process_group()
    while groups:
        del groups[0]
