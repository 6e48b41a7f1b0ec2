"""A private lab on this machine: SSH hosts and a Slurm cluster, for users and for tests.

`control` starts and stops labs. The hosts are in `namespaces` where that is allowed, and otherwise
on `loopback`. `init` and `relay` are scripts that are run by their paths.

It may import `context` and the layers below that.
"""
