"""Readers for test runners, whose tests may print results in any other format."""
