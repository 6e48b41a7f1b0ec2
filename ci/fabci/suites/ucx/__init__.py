"""The suites of UCX's contrib/test_jenkins.sh. `catalogue` lists them, and `driver` runs them.

`script` reads what the tree under test states, as `facts` describes it, and `selection` applies the
script's switches. `checks`, `configure_tests`, `examples`, `mpi`, `namespaces`, `offload`,
`perftest`, `unit_tests` and `wire_compat` describe their tests with `builder`. Of the other suites,
this package imports only `gtest` and `build_checks`.
"""
