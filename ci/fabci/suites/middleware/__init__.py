"""Runs the suites that the settings describe: MPI benchmarks and tests, SHMEM, and the like.

`driver` is the entry point. `selection` chooses the suites, `deployment` puts what they need on the
hosts, `described` and `testlist` make their tests, and `review` judges the output. For that,
`witness` reports on each rank, `data_paths` knows the ways around libfabric, and `traffic` measures
what went through it. Of the other suites, this package imports only `multinode` and
fabtests' `installation`.
"""
