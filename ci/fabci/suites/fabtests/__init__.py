"""Runs fabtests, which is libfabric's test suite. `suite` is the entry point.

There are three runners. The native one runs the tests that `selection` chooses, with the arguments
in `commands`. `upstream` runs runfabtests.sh, and `pytest_runner` runs runfabtests.py. `lists` and
`pytest_tree` read what those two scripts state, and `libraries` decides which libfabric each side
loads. This package imports no other suite.
"""
