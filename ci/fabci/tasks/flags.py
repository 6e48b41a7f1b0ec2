"""The flags that many tasks share."""

from fabci.runtime.definition import Flag

OUT = Flag("out", "Directory of the report. Default: an earlier task's, else fabci-out.", "out")


def table_flag(table: str, name: str, help: str, kind: type = str, key: str = "") -> Flag:
    """Make a flag that sets `key` in a table. The default key is its name without `no_`."""
    setting = f"{table}.{key or name.removeprefix('no_')}"
    return Flag(name, help, setting, kind, turns_off=name.startswith("no_"))


DRY_RUN = Flag("dry_run", "Print what would be done, and do nothing.", kind=bool)
TAP = Flag("tap", "Also write the report as results.tap.", "tap", bool)
KEEP_CORES = Flag("keep_cores", "Keep core files beside the logs.", "keep_cores", bool)

FAIL_FAST = Flag("fail_fast", "Start no more tests after a failure.", "fail_fast", bool)
RETRIES = Flag("retries", "How often a test that fails is tried again. Default: 0.", "retries")
SHARD_FLAGS = (
    Flag("worker", "Take this worker's share, counting from 0.", "worker"),
    Flag("nworkers", "Number of workers that share the work.", "nworkers"),
    Flag("durations", "File of durations, the same on all workers, to balance by.", "durations"),
)
HOSTS = Flag(
    "hosts",
    "Run on these SSH hosts: a,b or node[01-04] or a host file. Default: this machine.",
    "hosts",
    list,
)
INTERFACE = Flag(
    "interface", "Interface whose address tests use on each host, such as ib0.", "ssh.interface"
)
HOST_FLAGS = (HOSTS, INTERFACE)
DIAGNOSIS_FLAGS = (
    Flag("wrapper", "Run each test program under this command, such as valgrind.", "wrapper"),
    Flag("gdb", "Open this side of one test in gdb, such as server or client.", "gdb"),
    Flag("repeat", "Run each test this often. One failure fails it.", "repeat"),
    Flag("until_fail", "Repeat until a test fails, at most --repeat times.", "until_fail", bool),
)
"""Every task that runs tests has these. An option of a plug-in may take the place of one."""
SUITE_FLAGS = (*HOST_FLAGS, RETRIES, TAP, OUT, DRY_RUN)
"""The flags that `suite_task` gives every task that runs tests."""
