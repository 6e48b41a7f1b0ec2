"""Gets the source of a project, builds it by its recipe, and keeps the result in the cache.

`builder` is the entry point, and `delivery` wraps it for runs with remote hosts. `sources` finds
the source, `steps` turns a recipe into commands, and `build_runner` runs them, in a
`warm_tree` where it can.

It may import `context` and the layers below that.
"""
