"""The suites of UCX's contrib/test_jenkins.sh. `catalogue` lists them, and `driver` runs them.

`checks`, `examples`, `mpi`, `perftest` and `unit_tests` describe their tests with `builder`. Of the
other suites, this package imports only `gtest`.
"""
