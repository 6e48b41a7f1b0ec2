"""All settings, their schema and their loading."""
