"""Rank, node, launcher and DataLoader worker of this process, without importing torch."""
