"""A rollout as plain data, and the batches that it is cut into."""
