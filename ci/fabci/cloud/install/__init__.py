"""Install the EFA software, libfabric, fabtests, Intel MPI and NCCL on hosts.

script.py assembles one bash script from the .sh files here, and provisioning.py runs it on every
host. This package needs only SSH, and imports nothing from the rest of fabci.cloud.
"""
