"""Whether this machine has the hardware that a provider or a kind of memory needs."""

from fabci.execution.machine.view import Machine

_RDMA = ("an RDMA device", "sys/class/infiniband/*")
_OMNI_PATH = ("an Omni-Path adapter", "dev/hfi1*")
# psm3 and ucx can run over plain TCP, so they are not listed.
PROVIDER_DEVICES = {
    "verbs": _RDMA,
    "efa": ("an Elastic Fabric Adapter", "sys/bus/pci/drivers/efa/*:*"),
    "psm2": _OMNI_PATH,
    "opx": _OMNI_PATH,
    "cxi": ("a Slingshot adapter", "dev/cxi*"),
    "usnic": ("a Cisco usNIC", "sys/class/infiniband/usnic*"),
    "lpp": ("a FabreX adapter", "dev/klpp*"),
}
MEMORY_DEVICES = {
    "cuda": ("an NVIDIA GPU", "dev/nvidia[0-9]*"),
    "ze": ("an Intel GPU", "dev/dri/renderD*"),
    "rocr": ("an AMD GPU", "dev/kfd"),
    "neuron": ("an AWS Neuron device", "dev/neuron*"),
    "synapseai": ("a Gaudi accelerator", "dev/accel/accel*"),
}


def missing_device(name: str, machine: Machine | None = None) -> str | None:
    """Why the provider or device memory `name` cannot be used there, if it cannot."""
    machine = machine or Machine()
    if need := PROVIDER_DEVICES.get(name) or MEMORY_DEVICES.get(name):
        what, pattern = need
        if not machine.glob(pattern):
            where = f" on {machine.host.name}" if machine.host else ""
            return f"{name} needs {what}, and nothing matches /{pattern}{where}"
    return None
