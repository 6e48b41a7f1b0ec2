"""Runs a graph of jobs, here or through a batch scheduler, and merges their results.

`planning` and `jobs` turn the settings into jobs. `running` and `lifecycle` run, detach and resume
them, using `engine` (what to submit next), `dispatch` (how to submit it), `monitor` (when it has
ended) and `recording` (its result). The TOML files here are the shipped pipelines.

This package may import `analysis`, `cloud`, `suites` and all that they may. It never imports
`runtime` or `tasks`, so callers pass in what it needs of tasks.
"""
