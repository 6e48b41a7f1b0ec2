"""`machine.*`: questions about a machine, answered on standard output for scripts to read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.definition import collection, fabci_task

if TYPE_CHECKING:
    from fabci.execution.machine.devices import Network
    from fabci.runtime.call import Call

_MODULE = Flag("module", "Name of the module.", positional=True)
# The setting `hosts` says where tests run. A script that has it set still asks about this machine.
_HOST = Flag("host", "Ask this SSH host. Default: this machine.")


def _network(call: Call) -> Network:
    from fabci.config.hosts import is_host_name
    from fabci.execution.machine.devices import Network
    from fabci.execution.machine.view import Machine
    from fabci.model.errors import UsageError

    if (name := call.flags.get("host")) is None:
        return Network()
    if not is_host_name(name):
        raise UsageError(f'--host: "{name}" is not the name of one host')
    context = call.context
    hosts = context.held.enter_context(context.hosts.others([name], context.settings.ssh))
    return Network(Machine(host=hosts[0]))


@fabci_task(
    Flag("state", "PORT_ACTIVE, PORT_INIT, PORT_ARMED or PORT_DOWN.", positional=True), _HOST
)
def get_ib_devices(call: Call) -> None:
    """Print the InfiniBand ports that are in a state, as DEVICE:PORT."""
    from fabci.execution.machine.devices import PORT_STATES
    from fabci.model import values

    known = values.one_of(*PORT_STATES)
    state = call.value("state", lambda text: known(text.upper().removeprefix("PORT_")))
    call.print_answers(_network(call).ib_ports(state))


@fabci_task(_HOST)
def get_active_ib_devices(call: Call) -> None:
    """Print the active InfiniBand ports, as DEVICE:PORT."""
    call.print_answers(_network(call).ib_ports())


@fabci_task(_HOST)
def check_machine(call: Call) -> None:
    """Exit 65 if an InfiniBand port is stuck in INIT."""
    _network(call).check()


@fabci_task(_HOST)
def get_active_ip_ifaces(call: Call) -> None:
    """Print the interfaces that are up and have an IPv4 address."""
    call.print_answers(_network(call).active_interfaces())


@fabci_task(Flag("iface", "Name of the interface.", positional=True), _HOST)
def get_ifaddr(call: Call) -> None:
    """Print an interface's IPv4 addresses."""
    from fabci.model.errors import UsageError

    if (addresses := _network(call).addresses(name := call.value("iface", str))) is None:
        raise UsageError(f'there is no interface "{name}"')
    call.print_answers(addresses)


@fabci_task(_HOST)
def get_rdma_device_ip_addr(call: Call) -> None:
    """Print the IPv4 address of an RDMA device, if one has any."""
    call.print_answers(filter(None, [_network(call).rdma_address()]))


@fabci_task(_HOST)
def get_non_rdma_ip_addr(call: Call) -> None:
    """Print the address on the default route, if that is neither IPoIB nor RoCE."""
    call.print_answers(filter(None, [_network(call).non_rdma_address()]))


@fabci_task(Flag("cpulist", "A list such as 0-3,17.", positional=True))
def expand_cpulist(call: Call) -> None:
    """Print each CPU of a list."""
    from fabci.model import values

    call.print_answers(call.value("cpulist", values.cpu_list))


@fabci_task(Flag("index", "Which CPU, counting from 0. Past the end is the last.", positional=True))
def slice_affinity(call: Call) -> None:
    """Print one of the CPUs that this Jenkins executor, or else this process, may use."""
    import os

    from fabci.execution.machine.cpus import executor_cpus
    from fabci.model import values

    cpus = executor_cpus(os.environ) or sorted(os.sched_getaffinity(0))
    call.print_answers([cpus[min(call.value("index", values.whole_number), len(cpus) - 1)]])


@fabci_task()
def parallel_jobs(call: Call) -> None:
    """Print how many jobs a build uses, within the affinity mask and the cgroup's quota."""
    from fabci.execution.machine.cpus import usable_cpus

    call.print_answers([call.context.settings.build.jobs or len(usable_cpus())])


@fabci_task()
def have_ptrace(call: Call) -> None:
    """Print yes and exit 0 if this process may use ptrace. Otherwise print no and exit 1."""
    from fabci.execution.machine.view import Machine, may_ptrace

    may = may_ptrace(Machine())
    call.print_answers(["yes" if may else "no"])
    call.exit_code = int(not may)


@fabci_task(_MODULE)
def module_load(call: Call) -> None:
    """Print the shell code that loads a module, for eval. Exit 65 if it cannot be loaded."""
    from fabci.execution.machine import modules

    call.print_answers(modules.as_shell(modules.load(call.value("module", str))))


@fabci_task(_MODULE)
def module_unload(call: Call) -> None:
    """Print the shell code that unloads a module, for eval."""
    from fabci.execution.machine import modules

    call.print_answers(modules.as_shell(modules.unload(call.value("module", str))))


@fabci_task()
def try_load_cuda_env(call: Call) -> None:
    """Print the shell code that loads CUDA and gdrcopy and says what there is, for eval."""
    from fabci.execution.machine import modules
    from fabci.execution.machine.view import Machine
    from fabci.suites.ucx.installation import local_script
    from fabci.suites.ucx.job import load_cuda

    cuda = load_cuda(call.context.settings.ucx, Machine(), lambda: local_script(call.context))
    found = {
        "cuda": not cuda.missing,
        "gdrcopy": cuda.has_gdrcopy,
        "peer_memory": cuda.has_peer_memory,
    }
    call.print_answers(modules.as_shell(cuda.env))
    call.print_answers(f"have_{name}={'yes' if has else 'no'};" for name, has in found.items())
    call.print_answers([f"num_gpus={cuda.gpus};"])


@fabci_task()
def unload_cuda_env(call: Call) -> None:
    """Print the shell code that unloads CUDA and gdrcopy, for eval."""
    from fabci.execution.machine import modules
    from fabci.suites.ucx.installation import local_script
    from fabci.suites.ucx.job import CUDA_MODULES, module_names

    options, changes = call.context.settings.ucx, modules.Changes()
    for setting in reversed(CUDA_MODULES):
        for name in module_names(options, setting, lambda: local_script(call.context)):
            changes = modules.unload(name, changes)
    call.print_answers(modules.as_shell(changes))


tasks = collection(
    "machine",
    *(get_ib_devices, get_active_ib_devices, check_machine, get_active_ip_ifaces, get_ifaddr),
    *(get_rdma_device_ip_addr, get_non_rdma_ip_addr, expand_cpulist, slice_affinity),
    *(parallel_jobs, have_ptrace, module_load, module_unload, try_load_cuda_env, unload_cuda_env),
)
