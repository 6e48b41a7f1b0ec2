"""Logs in, cases out, in bounded memory. `fabci.readers.logs.cases` is the way in."""
