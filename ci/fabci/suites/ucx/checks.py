"""The suites that run UCX's small test programs and ucx_info. Each function yields one's tests."""

import dataclasses
import itertools
import random
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from fabci.config.suites import Ucx
from fabci.execution.machine.view import Env, may_ptrace
from fabci.model.commands import FAILING_CODES, Expect, Test
from fabci.model.results import Outcome
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts
from fabci.suites.ucx.builder import UcxTestBuilder, expecting, output_lacks, output_matches

_INFO = "bin/ucx_info"
_NO_IB = output_lacks(r"(?i)component:\s*ib\s*$", "the IB module was loaded though it is disabled")
_WITHOUT_IB = "^ib,rdmacm"
_ANY_FAILURE = Expect(FAILING_CODES | {-signal.SIGABRT})
_SHARED_MEMORY_PER_THREAD = 5000 << 10
_INIT_MT_RUNS, _INIT_MT_LIMIT = 10, 300.0
_UCM_HOOK_LIMIT = 10.0
"""Seconds for a run of test_hooks, unless the user has changed the time limit."""
_ALIASED = [
    (f"UCX_{transport}_{key}", f"UCX_RC_{key}")
    for key in ("TM_ENABLE", "TM_LIST_SIZE", "TX_MAX_BB")
    for transport in ("RC_MLX5", "DC_MLX5")
]


def ucx_info(builder: UcxTestBuilder) -> Iterator[Item]:
    everything = builder.job.script.words(facts.UCX_INFO)
    yield builder.single("ucx_info", builder.installed(_INFO), *everything)


def tl_check(builder: UcxTestBuilder) -> Iterator[Item]:
    """Check which transports UCX selects, and that it accepts many lanes."""
    prefix = str(builder.ucx.prefix)
    yield _python_test(builder, "transport selection", "test_ucx_tls.py", "-p", prefix)
    lanes = {"UCX_IB_NUM_PATHS": "8", "UCX_MAX_EAGER_LANES": "4", "UCX_MAX_RNDV_LANES": "4"}
    yield builder.single("many lanes", builder.installed(_INFO), "-u", "t", "-e", env=lanes)


def profiling_example(builder: UcxTestBuilder) -> str:
    source = builder.source("test/apps/profiling/ucx_profiling.c")
    return builder.compiled("ucx_profiling", source, "-lm", "-lucs")


def build_profiling(builder: UcxTestBuilder) -> Iterator[Item]:
    """Yield the compilation of the profiling example as a test, and not as a preparation."""
    program = profiling_example(builder)
    yield (
        builder.preparations.pop()
        if builder.has(program)
        else builder.single("compile ucx_profiling", program)
    )


def profiling(builder: UcxTestBuilder) -> Iterator[Item]:
    profile = builder.output("ucx_profiling.prof")
    env = {"UCX_PROFILE_MODE": "log", "UCX_PROFILE_FILE": profile}
    builder.prepare(
        builder.single("record a profile", profiling_example(builder), env=env), profile
    )
    reader = builder.installed("bin/ucx_read_profile")
    yield builder.single(
        "read it", reader, "-r", profile, review=output_matches("printf", "calc_pi", "print_pi")
    )


def ucs_load(builder: UcxTestBuilder) -> Iterator[Item]:
    name = "loading libucs opens no socket"
    if not may_ptrace(builder.job.machine):
        yield NotRun(name, "this process may not use ptrace")
    elif not builder.job.machine.has_program("strace"):
        yield NotRun(name, "strace is not installed")
    else:
        review = output_lacks("^socket", "it made a socket")
        yield builder.single(name, "strace", profiling_example(builder), review=review)


def ucs_dlopen(builder: UcxTestBuilder) -> Iterator[Item]:
    for name in ("test_ucs_dlopen", "test_dlopen_cfg_print"):
        yield builder.single(name, builder.in_place(f"test/apps/{name}"))


def ucp_dlopen(builder: UcxTestBuilder) -> Iterator[Item]:
    name, prefix = "dlopen of UCP loads CMA", builder.ucx.prefix
    modules = itertools.chain(
        prefix.glob("lib*/ucx/libuct_cma.so.0"), prefix.glob("lib/*/ucx/*_cma.*")
    )
    if any(modules) or not builder.ucx.is_built:
        yield builder.single(
            name, builder.in_place("test/apps/test_ucp_dlopen"), review=output_matches("cma")
        )
    else:
        yield NotRun(name, "this UCX has no CMA module")
    env = {"UCX_MODULES": _WITHOUT_IB}
    yield builder.single(
        "modules by variable", builder.installed(_INFO), "-d", env=env, review=_NO_IB
    )
    config = [builder.built("test/apps/test_ucp_config"), "-c", f"UCX_MODULES={_WITHOUT_IB}"]
    yield builder.single("modules by ucp_config_modify", *config, review=_NO_IB)


def ucm_hooks(builder: UcxTestBuilder) -> Iterator[Item]:
    """Install the memory hooks while threads call mmap. The seed decides how many threads."""
    job, program = builder.job, builder.in_place("test/apps/test_hooks")
    chance, cores = random.Random(job.seed), len(job.cpus)
    for number in range(1, int(job.script.words(facts.UCM_HOOK_RUNS)[0]) + 1):
        threads = chance.randint(1, 2 * cores)
        test = builder.single(f"test_hooks[{number}]", program, "-n", str(threads))
        limit = _UCM_HOOK_LIMIT if test.timeout == Ucx().timeout else test.timeout
        yield dataclasses.replace(test, timeout=limit, cores_per_side=min(threads, cores))


def no_cuda_context(builder: UcxTestBuilder) -> Iterator[Item]:
    yield builder.single("test_no_cuda_ctx", builder.built("test/apps/test_no_cuda_ctx"))


def init_mt(builder: UcxTestBuilder) -> Iterator[Item]:
    """Initialise UCP from as many threads as the cores and /dev/shm have room for."""
    blocks, size = (
        builder.job.machine.check_output("stat", "-fc", "%a %S", "/dev/shm") or "0 0"
    ).split()
    room = int(blocks) * int(size) // _SHARED_MEMORY_PER_THREAD
    threads = max(1, min(room, len(builder.job.cpus)))
    program, env = builder.built("test/apps/test_init_mt"), {"OMP_NUM_THREADS": str(threads)}
    for number in range(1, _INIT_MT_RUNS + 1):
        test = builder.single(f"test_init_mt[{number}]", program, env=env)
        yield dataclasses.replace(
            test, timeout=min(test.timeout, _INIT_MT_LIMIT), cores_per_side=threads
        )


def memtrack_limit(builder: UcxTestBuilder) -> Iterator[Item]:
    def limited(limit: str, sign: str) -> Test:
        env = {
            "UCX_MEMTRACK_DEST": "stdout",
            "UCX_HANDLE_ERRORS": "none",
            "UCX_MEMTRACK_LIMIT": limit,
        }
        program = builder.built("test/apps/test_memtrack_limit")
        return builder.single(
            f"test_memtrack_limit[{limit}]", program, env=env, review=output_matches(sign)
        )

    yield limited("512MB", "SUCCESS")
    yield expecting(limited("412MB", "reached"), test=_ANY_FAILURE)


def unused_env_var(builder: UcxTestBuilder) -> Iterator[Item]:
    """Check the warning about an unused variable, which UCX prints when a worker is created."""
    argv, env = [builder.installed(_INFO), "-epw", "-u", "t"], {"UCX_IB_PORTS": "mlx5_0:1"}
    yield builder.single(
        "unused variable", *argv, env=env, review=output_matches("unused.*UCX_IB_PORTS")
    )
    if builder.job.script.has(facts.FUZZY_MATCH):
        yield _python_test(builder, "fuzzy match", "test_fuzzy_match.py", "--ucx_info", argv[0])


def env_var_aliases(builder: UcxTestBuilder) -> Iterator[Item]:
    """Check that the mlx5 variables can be set under both of their names."""
    info = builder.installed(_INFO)
    if not builder.ucx.is_built:
        names = [f"{one} through {alias}" for one, other in _ALIASED for alias in (other, one)]
        for name in ("aliases", *dict(_ALIASED), *names):
            yield NotRun(name, "its command is known once UCX is built")
        return
    if (built := builder.check_output(info, "-b")) is None:
        yield NotRun("aliases", "ucx_info -b failed", Outcome.ERROR)
        return
    if not re.search(r"HW_TM *1$", built, re.MULTILINE):
        yield NotRun("aliases", "this UCX is built without hardware tag matching")
        return
    config = builder.check_output(info, "-c") or ""
    for variable, common in _ALIASED:
        if not (default := re.search(rf"^{variable}=(.+)", config, re.MULTILINE)):
            yield NotRun(variable, "it does not exist in UCX's configuration", Outcome.FAILED)
            continue
        value = _other_than(default[1])
        for alias in (common, variable):
            review = output_matches(f"^{variable}={re.escape(value)}$")
            name = f"{variable} through {alias}"
            yield builder.single(name, info, "-c", env={alias: value}, review=review)


def malloc_hook(builder: UcxTestBuilder) -> Iterator[Item]:
    if builder.has(tcmalloc := builder.built("test/apps/test_tcmalloc")):
        yield builder.single("test_tcmalloc", tcmalloc)
    else:
        yield NotRun("test_tcmalloc", "UCX was built without tcmalloc")
    if missing := builder.job.cuda.missing:
        yield NotRun("cuda_hook", missing)
        return
    dynamic, static = (
        builder.built(f"test/apps/test_cuda_hook_{link}") for link in ("dynamic", "static")
    )
    if not builder.has(static):
        yield NotRun("cuda_hook[static]", "UCX was built without libcudart_static.a")
    for mode in ("reloc", "bistro"):
        env: Env = {"UCX_MEM_CUDA_HOOK_MODE": mode}
        yield builder.single(f"cuda_hook[dynamic {mode}]", dynamic, env=env)
        yield builder.single(f"cuda_hook[dynamic {mode} driver]", dynamic, "-d", env=env)
        if builder.has(static):
            test = builder.single(f"cuda_hook[static {mode}]", static, env=env)
            # Relocation cannot reach into a runtime that is linked statically.
            yield test if mode == "bistro" else expecting(test, test=_ANY_FAILURE)
            yield builder.single(f"cuda_hook[static {mode} driver]", static, "-d", env=env)


def _other_than(value: str) -> str:
    """Return a valid value of a UCX variable that differs from `value`."""
    return {"y": "n", "n": "y", "inf": "15", "auto": "15"}.get(
        value, re.sub(r"\d", r"\g<0>1", value, count=1)
    )


def _python_test(builder: UcxTestBuilder, name: str, file: str, *arguments: str) -> Item:
    """Return a test of a script in test/apps, or a skip if its Python or a module is missing."""
    script, machine = builder.source(f"test/apps/{file}"), builder.job.machine
    if Path(script).is_file():
        text = Path(script).read_text(errors="replace")
        words = text.partition("\n")[0].removeprefix("#!").split()
        python = words[-1] if words and words[0].endswith("/env") else "".join(words[:1])
        if not machine.has_program(python):
            return NotRun(name, f"{file} needs {python}")
        for module in re.findall(r"^from (pkg_resources|distutils)\b", text, re.MULTILINE):
            if machine.check_output(python, "-c", f"import {module}") is None:
                return NotRun(name, f"{file} needs the module {module}, which {python} lacks")
    return builder.single(name, script, *arguments)
