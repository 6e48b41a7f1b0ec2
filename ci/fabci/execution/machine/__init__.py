"""Probes of the machine that fabci runs on."""
