"""What tells one kind of MPI from another, and what makes it use libfabric."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

CHATTER = re.compile(
    r"""^(?:
        ====\ .*\ ====\n(?:[\w ()]+:\ [^:\n]*\n)*(?:={10,}\n)?
        | (?:provider:\ \S+,\ score\ =|Required\ minimum\ FI_VERSION:).*\n
        | \[\S+\]\ \S*_ofi_component\.c:\d+:\ (?:[bm]tl:ofi:provider_|fi_getinfo\(\):\ Suc).*\n
    )""",
    re.VERBOSE | re.MULTILINE,
)
"""What MPIs print besides the provider when they are asked for that."""


@dataclass(frozen=True)
class Kind:
    title: str
    style: Literal["ompi", "hydra", "intel"]
    """Whose options its launcher takes."""
    launchers: Sequence[str]
    """Debian gives each MPI's programs a suffix, and the plain name to one of them."""
    compilers: Sequence[str]
    sign: str
    """What the launcher's --version says."""
    pmi: str
    """What `srun --mpi=` takes."""
    provider_line: str
    on_fabric: Mapping[str, str]
    """Sends all traffic through libfabric, that within a host too, and names the provider."""
    off_fabric: Mapping[str, str] = field(default_factory=dict)
    caveat: str = ""
    says_it_once: bool = False


_OPEN_MPI = Kind(
    "Open MPI",
    "ompi",
    ("mpirun.openmpi", "mpirun"),
    ("mpicc.openmpi", "mpicc"),
    r"Open MPI|OpenRTE",
    "pmix",
    # Open MPI 4 says `prov`, and its `provider` is the domain when the mtl is verbose.
    r"mtl:ofi:prov(?:ider)?: ([\w;]+)",
    {
        "OMPI_MCA_pml": "cm",
        "OMPI_MCA_mtl": "ofi",
        "OMPI_MCA_mtl_ofi_provider_include": "{provider}",
        "OMPI_MCA_btl_ofi_provider_include": "{provider}",
        "OMPI_MCA_osc": "^ucx",
        "OMPI_MCA_opal_common_ofi_verbose": "100",
    },
    {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"},
)
_MPICH = Kind(
    "MPICH",
    "hydra",
    ("mpiexec.mpich", "mpiexec.hydra", "mpiexec"),
    ("mpicc.mpich", "mpicc"),
    r"HYDRA build details",
    "pmi2",
    r"libfabric provider: ([\w;]+)",
    {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS": "0",
        "MPIR_CVAR_DEBUG_SUMMARY": "1",
    },
    says_it_once=True,
)
KINDS = {
    "ompi": _OPEN_MPI,
    "mpich": _MPICH,
    "impi": Kind(
        "Intel MPI",
        "intel",
        ("mpiexec.hydra", "mpiexec"),
        ("mpigcc", "mpicc"),
        r"Intel\(R\) MPI",
        "pmi2",
        r"libfabric provider: ([\w;]+)",
        {
            "I_MPI_FABRICS": "ofi",
            "I_MPI_OFI_LIBRARY": "{library}",
            "I_MPI_DEBUG": "1",
        },
        says_it_once=True,
    ),
    "sos": replace(
        _MPICH,
        title="Sandia OpenSHMEM",
        compilers=("oshcc",),
        says_it_once=False,
        provider_line=r"OFI provider: ([\w;]+)",
        on_fabric={"SHMEM_OFI_PROVIDER": "{provider}", "SHMEM_DEBUG": "1"},
    ),
    "oshmem": replace(
        _OPEN_MPI,
        title="Open MPI's OpenSHMEM",
        compilers=("oshcc",),
        caveat="only for its MPI layer: Open MPI's OpenSHMEM moves data with UCX",
    ),
}
