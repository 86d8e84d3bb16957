"""Nestings of tensors, numbers and arrays as flat lists of tensors, and back."""
