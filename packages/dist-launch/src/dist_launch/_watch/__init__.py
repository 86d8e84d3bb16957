"""The hang report: a thread in each rank that looks at its stack, and compares it with others'."""
