"""The test suites: what each one runs, and what counts as a pass.

A suite gets its builds, selects this worker's tests and hands them to `plan.run_plan`. `shards`
divides tests among workers, and `naming` names a suite in the report. `fabtests`, `middleware`,
`ucx`, `gtest` and `build_checks` hold the larger suites. `logs` and `aws_logs` make suites of logs
that other tools wrote. `wrapper` and `repetitions` change how the tests of any suite are run.

This package may import `builds`, `context` and the layers below them, but not `tasks`, `runtime`,
`pipelines`, `analysis`, `cloud` or `lab`.
"""
