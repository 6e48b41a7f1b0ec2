"""A private lab on this machine, for users and tests: SSH hosts, a Slurm cluster or RDMA guests.

`control` starts and stops labs. The hosts are in `namespaces` where that is allowed, and otherwise
on `loopback`. Hosts with RDMA are QEMU `guests`, which boot the `guest_image`. `init`, `relay` and
`switch` are scripts that are run by their paths.

It may import `builds` and the layers below that.
"""
