"""Reads logs into cases, and finds the diagnostics in them, in bounded memory.

`reading` is the entry point for a whole log, `scanner` for the output of one process, and `api`
for a plug-in's format. The shipped formats are in `formats`. This package may import `config` and
`model`, and starts no process.
"""
