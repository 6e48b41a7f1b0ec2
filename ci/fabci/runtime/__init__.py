"""Runs one call of a task: loads its settings, plans it, retries it and reports its verdict.

It knows nothing of Invoke or Nox. It may import any package but `tasks`.
"""
