"""Submits one build job for each recipe or EasyBuild easyconfig that is not installed yet.

`recipes` and `easyconfigs` work out what to build, and `jobs` runs that as a pipeline. This package
may import the rest of `pipelines`, which never imports it.
"""
