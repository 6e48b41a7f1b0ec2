"""Gets the source of a project, builds it by its recipe, and keeps the result in the cache.

`builder` is the entry point, and `delivery` wraps it for runs with remote hosts. `sources` finds
the source, `steps` turns a recipe into commands, and `build_runner` runs them, in a
`warm_tree` where it can. `changes` decides whether make can be trusted with an edit, and
`relocation` copies a warm tree into the `cache`.

For the modes asan, tsan and cov, `instrumenting` adds the compiler's flags, `under_test` checks
that a build has them before it is tested, and `gcov_counts` collects the coverage afterwards.

It may import `context` and the layers below that.
"""
