"""The tests of any project: those that ctest, Meson or make knows, and those under `[tests]`.

`driver` builds the project and makes a suite of each kind. `ctest`, `meson` and `programs` list
tests, and `ordering` selects, shards and schedules them.
"""
