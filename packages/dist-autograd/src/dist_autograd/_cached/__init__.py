"""`cached_backward`: a backward through encoders that hold one chunk's activations at a time."""
