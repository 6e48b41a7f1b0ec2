"""Closes the paths on which middleware can move data without libfabric, and finds those left open.

An MPI that has loaded libfabric may still use its own shared memory, its own sockets or UCX. Each
library has *switches*, which are environment variables that close such paths. witness.sh reports
the switches that a rank had with another value, no matter who changed them, and the library's class
here says what that means for the test.
"""

import enum
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from fabci.config.providers import Provider
from fabci.suites.middleware.witness import RankReports, Window


class Bypass(enum.Enum):
    """What is known about the use of an open path."""

    POSSIBLE = enum.auto()
    """Some data may have taken it. The test can pass, but its case claims less."""
    LIKELY = enum.auto()
    """A changed switch lets all the data take it. A test that requires traffic has to show some."""
    CERTAIN = enum.auto()
    """The data took it, because a switch was changed. The test fails."""
    UNAVOIDABLE = enum.auto()
    """The data took it, and the library offers no other. The test is a skip."""


@dataclass(frozen=True)
class OpenPath:
    """A way around libfabric that a test's data could take."""

    description: str
    bypass: Bypass = Bypass.POSSIBLE


@dataclass(frozen=True)
class DataPaths:
    """The paths of one library in one test. There is a subclass for each library."""

    provider: Provider
    major: int = 0
    """The major version of the MPI."""
    one_rank_per_host: bool = False
    needs_shared_windows: bool = False
    """The program has MPI_Win_allocate_shared."""

    can_use_libfabric: ClassVar[bool] = True
    """False if the data never goes through libfabric, so that measuring would mislead."""

    @property
    def switches(self) -> Mapping[str, str]:
        """The values that close the other paths. An empty one is watched, but is not set."""
        return {}

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        """Yield the paths that were open in a test that has ended."""
        yield from ()

    def _value(self, name: str, reports: RankReports) -> str:
        return reports.changed.get(name, self.switches.get(name, ""))

    def _opened_by(
        self, name: str, reports: RankReports, path: str, bypass: Bypass = Bypass.POSSIBLE
    ) -> OpenPath:
        return OpenPath(f"{name}={self._value(name, reports)} leaves {path} open", bypass)


_OTHER_BTLS = ("vader", "sm", "smcuda", "tcp", "openib", "uct", "ugni", "usnic", "portals4")
# These collectives use shared memory or a network library of their own, and not the pml.
_OTHER_COLLS = ("sm", "han", "xhc", "acoll", "hcoll", "ucc", "fca", "portals4")
_WINDOW_SWITCHES = ("OMPI_MCA_osc", "OMPI_MCA_btl", "OMPI_MCA_osc_sm_priority")


class OpenMpiPaths(DataPaths):
    """Open MPI 4 and 5.

    Messages go through the pml cm and the mtl ofi. Windows belong to an osc component: `sm` is
    shared memory, `pt2pt` (only in version 4) sends messages, and `rdma` uses the btls. Both `sm`
    and `rdma` put the windows of MPI_Win_allocate in shared memory if all ranks are on one host.
    """

    @property
    def switches(self) -> Mapping[str, str]:
        return {
            "OMPI_MCA_pml": "cm",
            "OMPI_MCA_mtl": "ofi",
            "OMPI_MCA_coll": f"^{','.join(_OTHER_COLLS)}",
            **self._window_switches(),
        }

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        # One pml and one mtl carry all messages, and they win by priority even if `ofi` is loaded.
        for framework, others, bypass in [
            ("pml", ("ob1", "ucx", "yalla", "ubcl"), Bypass.LIKELY),
            ("mtl", ("psm", "psm2", "portals4"), Bypass.LIKELY),
            ("coll", _OTHER_COLLS, Bypass.POSSIBLE),
        ]:
            if allowed := self._allowed(framework, others, reports):
                path = f"the {framework} {allowed[0]}"
                yield self._opened_by(f"OMPI_MCA_{framework}", reports, path, bypass)
        if Window.SHARED in reports.linked:
            yield OpenPath("the windows of MPI_Win_allocate_shared are shared memory")
        if Window.SHARED not in reports.called:
            yield from self._open_to_windows(reports)

    @property
    def _has_ofi_btl(self) -> bool:
        """The btl ofi needs atomics and refuses rxm, which rules out plain tcp and verbs."""
        return self.provider.util == "rxd" or not (
            self.provider.util or self.provider.core in ("tcp", "net", "verbs")
        )

    def _window_switches(self) -> dict[str, str]:
        only_ofi = f"^{','.join(_OTHER_BTLS)}"
        if self.major >= 5:
            # Without the btl ofi, one-sided programs need the others to run at all. Nothing but
            # windows uses a btl, since the pml is cm.
            return {
                "OMPI_MCA_osc": "rdma,sm",
                "OMPI_MCA_osc_sm_priority": "0",
                "OMPI_MCA_btl": only_ofi if self._has_ofi_btl else "self,sm,tcp",
            }
        # Only `sm` has shared windows. In version 4 its priority is fixed, and it would take other
        # windows too, so it is left out unless it is needed.
        osc = "sm,pt2pt" if self.needs_shared_windows else "pt2pt"
        if self.provider.core == "efa" and self.one_rank_per_host:  # keep using EFA's own RMA
            return {"OMPI_MCA_osc": f"rdma,{osc}", "OMPI_MCA_btl": only_ofi}
        return {"OMPI_MCA_osc": osc, "OMPI_MCA_btl": "self"}

    def _open_to_windows(self, reports: RankReports) -> Iterator[OpenPath]:
        osc = self._allowed("osc", ("sm", "rdma", "pt2pt", "ucx", "portals4", "ubcl"), reports)
        has_pt2pt = "pt2pt" in osc and self.major < 5
        has_ofi = "rdma" in osc and self._has_ofi_btl and self._allowed("btl", ("ofi",), reports)
        others = [f"the osc {name}" for name in osc if name not in ("sm", "rdma", "pt2pt")]
        if "rdma" in osc:
            others += [f"the btl {name}" for name in self._allowed("btl", _OTHER_BTLS, reports)]

        can_share = reports.ranks_share_a_host and ("rdma" in osc or "sm" in osc)
        if Window.ALLOCATED in reports.linked and can_share:
            # In version 4, `rdma` may find no btl that it can use, and leave windows to `pt2pt`.
            yield self._window_path(
                "Open MPI keeps the windows of MPI_Win_allocate in shared memory "
                "for ranks on one host",
                reports,
                takes_all=reports.are_on_one_host and ("sm" in osc or not has_pt2pt),
                is_used=Window.ALLOCATED in reports.called,
            )
        if reports.linked - {Window.SHARED} and others:
            is_the_only_way = not (has_pt2pt or has_ofi)
            yield self._window_path(
                f"Open MPI {self.major} has no path for windows through {self.provider}"
                if is_the_only_way
                else f"windows can use {others[0]}",
                reports,
                takes_all=is_the_only_way,
                is_used=bool(reports.called),
            )

    def _window_path(
        self, description: str, reports: RankReports, *, takes_all: bool, is_used: bool
    ) -> OpenPath:
        """Return a path that `takes_all` windows of a kind, of which one `is_used` for certain."""
        changed = [f"{k}={v}" for k, v in reports.changed.items() if k in _WINDOW_SWITCHES]
        if changed:
            description = f"with {' and '.join(changed)}, {description}"
        if takes_all and is_used:
            return OpenPath(description, Bypass.CERTAIN if changed else Bypass.UNAVOIDABLE)
        return OpenPath(description, Bypass.LIKELY if takes_all and changed else Bypass.POSSIBLE)

    def _allowed(self, framework: str, among: tuple[str, ...], reports: RankReports) -> list[str]:
        """Return those components that a framework's list, such as `a,b` or `^c`, lets it use."""
        value = self._value(f"OMPI_MCA_{framework}", reports).strip()
        named = {name.strip() for name in value.lstrip("^").split(",")}
        if framework == "btl" and named & {"sm", "vader"}:  # version 5 renamed it
            named |= {"sm", "vader"}
        is_exclusion = not value or value.startswith("^")
        return [name for name in among if (name in named) != is_exclusion]


class OpenMpiShmemPaths(OpenMpiPaths):
    """Open MPI's OpenSHMEM, which has no component for libfabric and so cannot be closed."""

    can_use_libfabric = False

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        yield OpenPath("Open MPI's OpenSHMEM moves data with UCX")


_ON = ("1", "yes", "true", "on", "enable")
_OFF = ("0", "no", "false", "off", "disable")


class MpichPaths(DataPaths):
    """MPICH with ch4:ofi. It uses no shared memory if it takes each rank for a node of its own."""

    @property
    def switches(self) -> Mapping[str, str]:
        return {"MPIR_CVAR_NOLOCAL": "1"}

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        # A bypass is not certain, since MPICH can be built without shared memory, as fabci's is.
        is_closed = self._value("MPIR_CVAR_NOLOCAL", reports).lower() in _ON
        if reports.ranks_share_a_host and not is_closed:
            bypass = Bypass.LIKELY if reports.are_on_one_host else Bypass.POSSIBLE
            yield self._opened_by("MPIR_CVAR_NOLOCAL", reports, "shared memory", bypass)


class IntelMpiPaths(DataPaths):
    """Intel MPI, whose other paths are shared memory and copies between the GPUs of a host."""

    @property
    def switches(self) -> Mapping[str, str]:
        return {"I_MPI_FABRICS": "ofi", "I_MPI_SHM": "", "I_MPI_OFFLOAD_IPC": "0"}

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        if not reports.ranks_share_a_host:
            return
        fabrics, shm, ipc = (self._value(name, reports).lower() for name in self.switches)
        if fabrics not in ("ofi", "ofi:ofi") and shm not in _OFF:
            is_certain = reports.are_on_one_host and fabrics in ("", "shm", "shm:ofi")
            bypass = Bypass.CERTAIN if is_certain else Bypass.POSSIBLE
            yield self._opened_by("I_MPI_FABRICS", reports, "shared memory", bypass)
        if ipc not in _OFF:
            yield self._opened_by("I_MPI_OFFLOAD_IPC", reports, "copies between GPUs")


class SandiaShmemPaths(DataPaths):
    """Sandia OpenSHMEM. Its on-node transports are chosen when it is built, and have no switch."""

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        # SHMEM_DEBUG makes it print the arguments of its configure.
        flag = re.search(r"--with-(xpmem|cma)\b(?!=no\b)", output)
        if flag and reports.ranks_share_a_host:
            yield OpenPath(f"this build has the on-node transport {flag[1].upper()}")


class OneCclPaths(DataPaths):
    """oneCCL, which has the provider shm and, between GPUs, the algorithm `topo`.

    Turning `topo` off also turns off the SYCL kernels, which work the same way. If shm is the
    provider under test, oneCCL refuses to start unless its switch for shm is on.
    """

    @property
    def switches(self) -> Mapping[str, str]:
        return {"CCL_ATL_SHM": "1" if self.provider.core == "shm" else "0", "CCL_TOPO_ALGO": "0"}

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        paths = {"CCL_ATL_SHM": "the provider shm", "CCL_TOPO_ALGO": "copies between GPUs"}
        if self.provider.core == "shm":
            del paths["CCL_ATL_SHM"]
        for name, path in paths.items():
            if name in reports.changed and reports.ranks_share_a_host:
                yield self._opened_by(name, reports, path)


_NCCL_CHANNEL = re.compile(
    r"NCCL INFO (?:Channel|Ring|CollNet) .*? via ((?:NET|COLLNET)/[A-Za-z][\w ]*|P2P|SHM)"
)
_NCCL_PLUGINS = ("net/libfabric", "net/aws libfabric", "net/ofi")
"""The names under which versions of aws-ofi-nccl appear."""


def nccl_channels(output: str) -> tuple[int, list[str]]:
    """Return how many of NCCL's channel lines name libfabric, and what each of the others names."""
    transports = _NCCL_CHANNEL.findall(output)
    others = [name for name in transports if name.lower() not in _NCCL_PLUGINS]
    return len(transports) - len(others), others


class NcclPaths(DataPaths):
    """NCCL, which logs the transport of each channel that it connects."""

    @property
    def switches(self) -> Mapping[str, str]:
        return {
            "NCCL_P2P_DISABLE": "1",
            "NCCL_SHM_DISABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_NET": "",
        }

    def open_paths(self, reports: RankReports, output: str) -> Iterator[OpenPath]:
        through_libfabric, others = nccl_channels(output)
        if others:
            names = " and ".join(sorted(set(others)))
            bypass = Bypass.POSSIBLE if through_libfabric else Bypass.CERTAIN
            yield OpenPath(f"NCCL connected channels via {names}", bypass)
        paths = {"NCCL_NVLS_ENABLE": "NVLink SHARP"}  # it has no channel lines
        if not (through_libfabric or others):  # they were not logged
            paths |= {"NCCL_P2P_DISABLE": "P2P", "NCCL_SHM_DISABLE": "SHM"}
            paths |= {"NCCL_MNNVL_ENABLE": "NVLink between hosts"}
            if f"net/{self._value('NCCL_NET', reports).lower()}" not in _NCCL_PLUGINS:
                paths |= {"NCCL_NET": "another network"}
        for name, path in paths.items():
            if name in reports.changed:
                is_on_host = path in ("P2P", "SHM") and reports.are_on_one_host
                takes_all = is_on_host or name == "NCCL_NET"
                bypass = Bypass.LIKELY if takes_all else Bypass.POSSIBLE
                yield self._opened_by(name, reports, path, bypass)


COLLECTIVES: Mapping[str, type[DataPaths]] = {"nccl": NcclPaths, "oneccl": OneCclPaths}
"""The paths of the libraries that a suite's `collectives` can name."""
