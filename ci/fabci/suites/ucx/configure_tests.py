"""The suite that runs UCX's configure with several options, and checks the modules it chooses."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from fabci.execution.machine.toolchain import find_toolchain
from fabci.execution.short_commands import check_output
from fabci.model.commands import Command, Side, Test
from fabci.model.results import Outcome
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts
from fabci.suites.ucx.builder import Review, UcxTestBuilder, output_lacks, output_matches
from fabci.suites.ucx.script import JENKINS

_RUN = re.compile(r"^\s*\.\./(?=contrib/configure)", re.MULTILINE)
_CHECK = re.compile(r"\bif (! )?grep -q?wE '(\^build_modules=[^']*)' config\.log")
_SHOW_MODULES = '"$@" && grep "^build_modules=" config.log'
_VERBS_HEADERS = ("infiniband/verbs.h", "infiniband/mlx5dv.h", "rdma/rdma_cma.h")


def configure_tests(builder: UcxTestBuilder) -> Iterator[Item]:
    """Yield a test for each call of configure in the script. They run on the controller."""
    source, settings = builder.ucx.source, builder.job.settings
    text = builder.job.script.functions.get(facts.CONFIGURE_TESTS.function)
    if not source or text is None:
        yield NotRun("configure", f"needs {JENKINS} of UCX's source: give --tree")
        return
    if (source / "config.status").exists() and settings.ucx.prefix:
        yield NotRun("configure", f"{source} is configured in place, which rules out other builds")
        return
    toolchain = find_toolchain(settings.compiler, settings)
    env = {**toolchain.loaded, **toolchain.env, **settings.build.env}
    env |= {"CC": toolchain.cc, "CXX": toolchain.cxx}

    def test(name: str, *argv: str, cwd: Path | None = None, review: Review | None = None) -> Test:
        side = Side("test", Command(argv, env, cwd), host=None)
        return Test(name, [side], settings.ucx.timeout, review=review)

    if not (source / "configure").exists() and not settings.ucx.prefix:
        builder.preparations.append(test("autogen", "./autogen.sh", cwd=source))
    runs = _RUN.split(text)[1:]
    if not runs:
        yield NotRun("configure", "fabci finds no call of configure in the script", Outcome.ERROR)
    for run in runs:
        script, *flags = shlex.split(run.partition("\n")[0])
        name, check = f"configure[{' '.join(flags)}]", _CHECK.search(run)
        headers = [f"-include{header}" for header in _VERBS_HEADERS]
        probe = [toolchain.cc, "-E", *headers, "-xc", os.devnull]
        if not check:
            yield NotRun(name, "fabci does not understand what the script checks", Outcome.ERROR)
        elif "--with-verbs" in flags and check_output(*probe, env=env) is None:
            yield NotRun(name, "the headers of libibverbs and librdmacm are not installed")
        else:
            modules = rf"{check[2]}\b"
            review = (
                output_matches(modules)
                if check[1]
                else output_lacks(modules, "a module is built though it is disabled")
            )
            argv = ["sh", "-c", _SHOW_MODULES, "sh", str(source / script), *flags]
            yield test(name, *argv, review=review)
