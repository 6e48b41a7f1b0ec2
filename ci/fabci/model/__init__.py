"""Cases, commands, errors and settings. Imports nothing else of fabci."""
