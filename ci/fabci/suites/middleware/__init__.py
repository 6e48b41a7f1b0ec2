"""Runs the suites that the settings describe: MPI benchmarks and tests, SHMEM, and the like."""
