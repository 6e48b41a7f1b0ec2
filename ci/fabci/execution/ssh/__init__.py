"""Hosts that are reached through the system's OpenSSH."""
