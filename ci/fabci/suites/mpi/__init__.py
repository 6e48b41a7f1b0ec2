"""MPI and OpenSHMEM over the libfabric under test: finding, launching and proving."""
