"""Start ranks from a script, a notebook, a test or a cluster, and stop them cleanly."""
