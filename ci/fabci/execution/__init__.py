"""Starts, watches and stops processes, on this machine and on SSH hosts.

`supervisor` runs builds and tests, and `short_commands` runs quick queries such as git's. `runner`
and `pool` run a suite's tests on `hosts`. `ledger` records what a run holds, so that `cleanup` can
release it after a crash. `machine` finds out what a machine has. `backtraces` reads the core of a
process that has crashed, and `stacks` the threads of one that hangs.

It may import `logs`, `config` and `model`.
"""
