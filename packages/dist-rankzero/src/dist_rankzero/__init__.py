"""Run, log and go first on chosen ranks, without importing torch."""
