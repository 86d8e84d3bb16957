"""The differentiable collectives."""
