"""Which work exists and who does it: the matrix and shards."""
