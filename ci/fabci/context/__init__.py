"""What a running task works with, and how it records its suites.

It may import `reports`, `results`, `execution`, `logs`, `config` and `model`.
"""
