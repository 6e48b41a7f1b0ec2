"""The lines that an MPI prints only because fabci has asked it to name its provider.

They are left out of a failure's excerpt, and out of the output of a test that may print nothing but
its verdict.
"""

import re

# MPICH prints its summary (MPIR_CVAR_DEBUG_SUMMARY) in parts. Each is a heading, lines of the form
# `name: value`, and sometimes a rule. Any such line below a heading is taken for a part of it, so
# that a later version may add more. The known names also count on their own, because spawned jobs
# print their summaries at the same time.
_MPICH_HEADING = r"====+\ \w.*\ ====+ | MPICH\ \d\S*\ -\ .*\ -\ .*"
_MPICH_LINE = r"""
    Required\ minimum\ FI_VERSION:.* | provider:\ \S+,\ score\ =.*
    | (?:MPI(?:R|DI?)(?:_[A-Z_]+|/shm)?(?:\ \(GPU\))? | sizeof\(\w+\) | MAXIMUM\ [A-Z ]+):\ .*
    | (?:max_\w+ | \w+_iov_limit | num_(?:vcis|vnis|nics)):\ -?\d+
    | (?:error\ checking | QMPI | debugger\ support | thread(?:\ level|\ CS|comm))\ +:\ \S+
    | Global\ config\ file:\ .* | Rank:\ \d+,\ Local_rank:\ \d+,\ NIC:\ .* | ={10,}
    # With --enable-g=mem, a table of allocations follows at the end.
    | \ *CLASS\t\ *MAX\ ALLOCATED\t.* | \ *MPL_MEM_\w+(?:\t\ *\d+){4}
"""
_OPEN_MPI_LINE = r"""
    \[\S+\]\ \S*_ofi_component\.c:\d+:\ (?:[bm]tl:ofi:provider_|fi_getinfo\(\):\ Suc).*
"""

DEBUG_OUTPUT = re.compile(
    rf"""^(?:
        (?:{_MPICH_HEADING})\n(?:[\w ()/]+:\ [^:\n]*\n)*
        | (?:{_MPICH_LINE}|{_OPEN_MPI_LINE})\n
    )""",
    re.VERBOSE | re.MULTILINE,
)
