"""All settings, their schema and their loading, and the plug-ins that the settings name.

`settings`, `suites`, `pipeline` and `ec2` define the tables, with the types in `notations`.
`loading.load_settings` fills them from files, variables and flags. This package may import only
`fabci.model`, and starts no process.
"""
