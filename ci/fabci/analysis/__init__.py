"""Find out what has changed: `compare`, `ab`, `bisect`, `coverage` and the history of results.

`compare` is in comparison.py, with baselines.py, findings.py and metric_findings.py. `ab` is in
ab.py, and `bisect` in bisection.py, with bisect_criteria.py and bisect_search.py. Those two build
commits and run tasks on them through trials.py. statistics.py decides whether a measurement has
changed.

This package may import suites, builds, context and the layers below them. It may not import cloud,
pipelines, runtime or tasks.
"""
