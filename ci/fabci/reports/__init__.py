"""Render results for people and for CI servers: the terminal, JUnit, HTML, Markdown and TAP.

The results themselves, and the verdict on them, come from fabci.results. directory.py writes the
rendered files into the output directory, and ci_systems.py talks to the surrounding CI system.

This package may import results, execution, logs, config and model. Every task loads it, so slow
imports, such as rich and the HTML renderer, are made where they are needed.
"""
