"""The suites of UCX's contrib/test_jenkins.sh."""
