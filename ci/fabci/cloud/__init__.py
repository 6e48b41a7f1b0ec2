"""EC2 instances as test hosts: launch them, install software on them, and remove them.

A fleet (fleet.py) is the instances and the placement group of one output directory. launch.py and
teardown.py implement the tasks, on top of request.py, removal.py and api.py. So that no instance
outlives its run, a fleet is in the ledger before it exists (recovery.py), carries tags that
`cleanup` can find (tags.py), and shuts itself down when it expires (expiry.sh).

This package may import suites, builds, context and the layers below them. It may not import
analysis, pipelines, runtime or tasks. boto3 is slow to load, and is imported only on connecting.
"""
