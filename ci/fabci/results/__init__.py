"""The stored plan and cases of a report, attempts, known failures, and the verdict.

`store` is how tasks read and change a report, and `verdict` judges one. This package renders
nothing. It may import `execution`, `logs`, `config` and `model`.
"""
