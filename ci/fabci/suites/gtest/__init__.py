"""Runs any googletest program."""
