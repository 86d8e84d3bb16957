"""One object per operation, and the code that runs it eagerly, compiled or asynchronously."""
