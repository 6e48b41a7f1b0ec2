"""`init`: the files with which a checkout adopts fabci."""

from fabci.scaffold.writing import scaffold

__all__ = ["scaffold"]
