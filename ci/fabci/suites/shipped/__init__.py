"""The suites that fabci ships and that are written with `@suite`, as a plug-in's are.

Each module here defines the suite of its own name, and is found without being listed. Every start
of fabci imports these modules, so they take `suite` from `fabci.suites.registry`, and import
everything else of fabci within the suite's function.
"""
