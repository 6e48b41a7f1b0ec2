"""The log formats that fabci ships. Each module registers its own, so a new one edits no list.

A module here may import the rest of `fabci.logs`, except `reading` and `content`, which drive it.
"""
