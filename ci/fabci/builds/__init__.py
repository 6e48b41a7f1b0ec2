"""Sources, build steps and the build cache."""
