"""Starting, supervising and ending the ranks of one node, for `spawn` and the command."""
