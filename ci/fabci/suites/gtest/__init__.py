"""Runs any googletest program, in parallel batches of tests. `suite` is the entry point.

`program` makes the commands and lists the tests, and `batch` follows one process. This package
imports no other suite.
"""
