"""Collectives with exact gradients, and contrastive losses in linear memory."""
