"""Put a collective into the autograd graph, so that all ranks run the same derivatives."""
