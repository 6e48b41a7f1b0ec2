"""CI for HPC network middleware.

The public Python interface is `fabci.tasks.namespace`, the tasks in it, and
`fabci.sessions.register`. Every other name in the package is internal.
"""
