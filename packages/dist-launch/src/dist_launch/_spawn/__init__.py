"""`spawn`: sending a function to the ranks, and their results back."""
