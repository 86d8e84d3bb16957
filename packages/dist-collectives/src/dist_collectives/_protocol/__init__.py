"""One call on one group: its turn, its handshake, and how all ranks fail together."""
