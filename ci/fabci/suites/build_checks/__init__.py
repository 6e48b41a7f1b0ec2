"""The checks of `check-build`: compiler warnings, `make distcheck`, packages and the ABI.

Each check is a suite. Its commands are cases, and so is each problem that their output reports.
`recording` has what they all share, and `scratch_build` the private copy that most of them work in.
"""
