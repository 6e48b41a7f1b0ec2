"""Runs a graph of jobs and reports it. The shipped pipelines are the TOML files here."""
