"""A private lab on this machine: SSH hosts and a Slurm cluster, for users and for tests."""
