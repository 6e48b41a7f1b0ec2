"""Runs the suites that the settings describe: MPI benchmarks and tests, SHMEM, and the like.

`driver` is the entry point. `selection` chooses the suites, `deployment` puts what they need on the
hosts, `described` and `testlist` make their tests, and `review` judges the output. Of the other
suites, this package imports only `multinode` and fabtests' `installation`.
"""
