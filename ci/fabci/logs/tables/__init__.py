"""Benchmark tables, one module per tool."""
