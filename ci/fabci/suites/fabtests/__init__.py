"""libfabric's test suite."""
