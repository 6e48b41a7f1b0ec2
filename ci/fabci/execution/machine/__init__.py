"""Finds out what a machine has: CPUs, devices, networks, modules, compilers and packages.

This package may import the rest of `execution`. `packages` runs before anything is installed, so
this file must import nothing.
"""
