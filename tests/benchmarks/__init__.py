"""Benchmarks, run by `make bench`. Each compares fabci with a peer in the same run."""
