"""The contrastive losses, in memory that is linear in the batch."""
