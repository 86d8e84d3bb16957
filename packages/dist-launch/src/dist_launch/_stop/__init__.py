"""Stopping on a signal."""
