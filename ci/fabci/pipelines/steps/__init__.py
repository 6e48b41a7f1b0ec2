"""The steps around a pipeline's jobs: examining the change, passing on results, and cleaning up.

Each is also a task of its own. This package may import `builds` and the layers below it, and
nothing else from `pipelines`.
"""
