"""What fabci knows of UCX's CI scripts: where they state a value, and what they contain.

A value is read from the tree under test. Its default here serves an installation that has no
source, from the version `since` on.
"""

from dataclasses import dataclass

OLDEST, NEWEST = "1.13", "1.23"
TOP_LEVEL = ""
"""Stands for the text outside all functions, in buildlib/tools/common.sh."""


@dataclass(frozen=True)
class Fact:
    """Something that one function of the scripts does, or a value that it holds."""

    function: str
    pattern: str = ""
    """Matches in that function. Its first group, if it has one, is the value in shell words."""
    default: str = ""
    """The value to take if there is no script, or the pattern does not match."""
    since: str = OLDEST
    """The first version of UCX that has it."""


def _loop(function: str, variable: str, default: str) -> Fact:
    return Fact(function, rf"^\s*for {variable} in ([^;$\n]+)(?:;|$)", default)


def _variable(function: str, name: str, default: str, since: str = OLDEST) -> Fact:
    return Fact(function, rf'^\s*{name}="?([^"$\n]+)"?$', default, since)


UCX_INFO = Fact(
    "run_ucx_info", r"/ucx_info (-[^$\n]+)$", "-s -f -c -v -y -d -b -p -w -e -uart -m 20M -T -M"
)
HELLO_TRANSPORTS = _loop("run_ucp_hello", "tls", "all tcp,cuda shm,cuda")
HELLO_MODES = _loop("run_ucp_hello", "test_mode", "-w -f -b -erecv -esend -ekeepalive")
SEND_FUNCTIONS = _loop("run_uct_hello", "send_func", "-i -b -z")
APIS = _variable("run_client_server", "api_list", "am tag stream", "1.15")
MESSAGE_SIZES = _variable("run_client_server", "msg_size_list", "1 16 256 4096 65534", "1.15")
IO_DEMO = Fact(
    "run_io_demo",
    r'test_args="\$@ ([^$\n]+) -m \$',
    "-o write,read -d 128:4194304 -P 2 -i 10000 -w 10",
)
HOOK_MODES = _loop("test_malloc_hooks_mpi", "mode", "reloc bistro")
HOOK_TESTS = _loop(
    "test_malloc_hooks_mpi",
    "tname",
    "malloc_hooks malloc_hooks_unmapped external_events flag_no_install",
)
MPI_BUILD = Fact("run_mpi_tests", r"^\s*build ([\w-]+ [^$\n]+)$", "release --with-mpi")
RELEASE_FILTER = Fact(
    "run_gtest_release",
    r"GTEST_FILTER=(\S+)",
    "*test_obj_size*:*test_ucp_tag_match.rndv_rts_unexp*",
)
NT_BUFFER_FILTER = Fact(
    "run_nt_buffer_transfer_tests", r"--gtest_filter=(\S+)", "test_arch.*", "1.18"
)
UCM_HOOK_RUNS = Fact("test_ucm_hooks", r"^\s*total=(\d+)$", "30", "1.16")
DEVICE_TRANSPORTS = _variable(
    "run_ucx_perftest_cuda_device", "gda_tls", "cuda_copy,rc,rc_gda", "1.20"
)
MODULES = {
    "cuda_module": _variable(TOP_LEVEL, "CUDA_MODULE", "dev/cuda11.4"),
    "gdrcopy_module": _variable(TOP_LEVEL, "GDRCOPY_MODULE", "dev/gdrcopy2.3_cuda11.4"),
    "mpi_module": _variable("run_mpi_tests", "mpi_module", "hpcx-ga-gcc"),
    "armclang_module": Fact(
        "run_gtest_armclang", r"module_load ([\w/.-]+)", "arm-compiler/arm-hpc-compiler"
    ),
    "valgrind_module": Fact(
        "run_valgrind_check", r"module load ([\w/.-]+)", "tools/valgrind-3.12.0", "1.17"
    ),
}
"""By the setting in `[ucx]` that overrides each."""
VALUES = (
    *(UCX_INFO, HELLO_TRANSPORTS, HELLO_MODES, SEND_FUNCTIONS, APIS, MESSAGE_SIZES, IO_DEMO),
    *(HOOK_MODES, HOOK_TESTS, MPI_BUILD, RELEASE_FILTER, NT_BUFFER_FILTER, UCM_HOOK_RUNS),
    *(DEVICE_TRANSPORTS, *MODULES.values()),
)

FUZZY_MATCH = Fact("test_unused_env_var", "test_fuzzy_match", since="1.14")
NO_CUDA_CONTEXT = Fact("test_no_cuda_context", since="1.15")
CUDA_ATOMICS = Fact("run_ucx_perftest", "test_types_ucp_amo", since="1.15")
CUDA_HOOKS = Fact("run_malloc_hook_gtest", "cuda_hooks", since="1.16")
UCM_HOOKS = Fact("test_ucm_hooks", since="1.16")
NAMESPACES = Fact("test_namespace", since="1.16")
SEPARATE_VALGRIND = Fact("run_valgrind_check", since="1.17")
NT_BUFFER_TRANSFER = Fact("run_nt_buffer_transfer_tests", since="1.18")
CONFIGURE_TESTS = Fact("run_configure_tests", since="1.19")
PERFTEST_DAEMON = Fact("run_ucx_perftest_with_daemon", since="1.19")
CUDA_DEVICE = Fact("run_ucx_perftest_cuda_device", since="1.20")
MPI_CUDA = Fact("run_mpi_tests", "test_mpi_cuda", since="1.20")
RMA_CUDA = Fact("run_mpi_tests", "test_rma_cuda", since="1.21")
CUDA_USER_CONTEXT = Fact("run_cuda_usr_ctx_gtest", since="1.21")
RKEY_DESTROY = Fact("run_mpi_tests", "test_ucp_rkey_destroy", since="1.23")
PROTOCOL_SWITCHES = {
    "yes": Fact("run_test_proto_enable", since="1.14"),
    "no": Fact("run_test_proto_disable", since="1.16"),
}
"""What each value of PROTO_ENABLE selects. UCX 1.20 has dropped that switch."""

REPLACED = """
    build build_ucx_profiling_test check_machine do_distributed_task expand_cpulist
    get_active_ib_devices get_active_ip_ifaces get_ib_devices get_ifaddr get_my_tasks
    get_non_rdma_ip_addr get_rdma_device_ip_addr log_error log_warning make_clean module_load
    module_unload prepare run_asan_check run_client_server run_client_server_app
    run_configure_tests run_cuda_usr_ctx_gtest run_gtest run_gtest_armclang run_gtest_make
    run_gtest_release run_gtest_watchdog_test run_hello run_io_demo run_loopback_app
    run_malloc_hook_gtest run_mpi_tests run_nt_buffer_transfer_tests run_release_mode_tests
    run_specific_tests run_test_proto_disable run_test_proto_enable run_tests
    run_ucp_client_server run_ucp_hello run_uct_hello run_ucx_info run_ucx_perftest
    run_ucx_perftest_cuda_device run_ucx_perftest_with_daemon run_ucx_tl_check run_valgrind_check
    set_gtest_common_test_flags set_gtest_make_test_flags set_ucx_common_test_env should_do_task
    slice_affinity start_perftest_daemon step_server_port test_env_var_aliases test_init_mt
    test_malloc_hook test_malloc_hooks_mpi test_memtrack test_namespace test_namespace_pid
    test_no_cuda_context test_profiling test_ucm_hooks test_ucp_dlopen test_ucs_dlopen
    test_ucs_load test_unused_env_var try_load_cuda_env unload_cuda_env unset_test_flags
""".split()  # noqa: SIM905
"""The functions whose work fabci does."""
NOT_REPLACED = {
    "run_ucx_perftest_fault_tolerance": "it blocks mlx5 ports with ucx_drop_tool, which is no part "
    "of UCX",
}
"""The functions that fabci knows and does not replace, each with the reason."""
HELPERS_OF_NOT_REPLACED = (
    "kill_background_processes",
    "parse_active_devices",
    "verify_active_devices",
)
"""The functions that serve only those in NOT_REPLACED."""

KNOWN_NAMES = {
    "the program": (
        r"\btest/(?:apps|mpi)/([\w.]+)",
        """iodemo profiling test_dlopen_cfg_print test_fuzzy_match.py test_hooks test_init_mt
        test_memhooks test_memtrack_limit test_mpi_cuda test_no_cuda_ctx test_rma_cuda
        test_tcmalloc test_ucp_config test_ucp_dlopen test_ucp_rkey_destroy test_ucs_dlopen
        test_ucx_tls.py""",
    ),
    "the batch file": (
        r"\bucx_inst_ptest}?/(\w+)",
        """msg_atomic msg_pow2 msg_pow2_large msg_pow2_short test_types_cuda_ucp
        test_types_short_ucp test_types_short_uct test_types_ucp test_types_ucp_amo
        test_types_ucp_daemon test_types_ucp_device_cuda test_types_ucp_rma test_types_uct
        transports""",
    ),
    "the gtest filter": (
        r"""\bGTEST_FILTER=['"]?([^\s'"]+)""",
        """*test_p2p_create_destroy_ctx* cuda_hooks.* malloc_hook_cplusplus.mallopt
        malloc_hook_cplusplus.mmap_ptrs test_memtrack.sanity test_watchdog.watchdog_timeout""",
    ),
}
"""For each kind of thing that a function runs: how to find it, and the ones that fabci runs too."""
