"""The data that all other packages share: commands, tests, results and errors.

It also holds their helpers for text, secrets, small notations and the debug log. This package
imports nothing else of fabci, and starts no process.
"""
