"""The history: the results of earlier runs, in one SQLite file under the state directory.

It supplies the baselines of `compare` and the lists of flaky and slow tests. Every task that
records results loads recording.py, database.py and prune.py, so these must not import anything
slow, nor any other part of fabci.analysis.
"""
