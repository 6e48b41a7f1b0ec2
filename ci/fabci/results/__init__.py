"""The stored plan and cases of a report, attempts, known failures, and the verdict.

This package renders nothing. It may import `execution`, `logs`, `config` and `model`.
"""
