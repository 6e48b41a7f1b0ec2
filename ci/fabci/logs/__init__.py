"""Logs in, cases out, in bounded memory. `fabci.logs.cases` is the way in."""
