"""What `init` writes for each kind of project."""

import json
import re
import shutil
from dataclasses import dataclass

from fabci.config.json_schema import SHIPPED
from fabci.config.loading import FILE_NAME
from fabci.scaffold.checkout import KNOWN, Checkout

_DIRECTIVE = f"#:schema ./{SHIPPED.name}\n"
_LIBFABRIC = """\
project = "libfabric"

# `nox` runs fabtests for each combination.
[matrix]
compilers = {compilers}
modes = ["reg", "dbg"]
providers = ["tcp", "udp"]
ucx_modes = []
"""
_UCX = """\
project = "ucx"

# `nox` runs UCX's suites for each combination.
[matrix]
compilers = {compilers}
ucx_modes = ["devel", "release"]
ucx_shards = 2
providers = []  # no sessions for libfabric

[ec2_matrix]
labels = []
"""
_OTHER = """\
project = "{project}"

# No sessions for libfabric, UCX or EC2.
matrix.compilers = []
ec2_matrix.labels = []

[recipes.{project}]
source = "."
flags = []  # for configure

# `nox` and `inv run-pipeline` run each job.
[[job]]
name = "{job}"
task = "{task} --compiler {{compiler}}"{remark}
matrix.compiler = {compilers}
"""
_TASKS = '''\
"""fabci's tasks and this project's own, for `inv`."""

from invoke import task

from fabci.tasks import {imports}


@task
def smoke(c, compiler="{compiler}"):
    """{purpose}"""
    new_report(c)
    {step}


namespace.add_task(smoke)
'''
_NOXFILE = '''\
"""The Nox sessions that fabci.toml describes."""

{imports}from fabci.sessions import register

register()
{default}'''
_MERGE = "Add to it, with `project` above its first table, and no table twice"
_ADD_TASKS = """\
from fabci.tasks import namespace  # in place of any `ns` or `namespace` of your own

namespace.add_task(YOUR_TASK)  # for each task of your own, or `inv` will not find it
"""


@dataclass(frozen=True)
class File:
    name: str
    text: str
    sign: str = ""
    """A file in which this regular expression is found is set up already."""
    addition: str = ""
    """What any other needs."""
    how: str = "Add to it"


def files_for(checkout: Checkout) -> list[File]:
    project = checkout.project
    compilers = [name for name in ("gcc", "clang") if shutil.which(name)] or ["gcc"]
    facts = {"project": project, "compilers": json.dumps(compilers)}
    if project == "libfabric":
        settings, task = _LIBFABRIC.format(**facts), "run_fabtests"
        purpose = "Build with debugging on, and run the unit tests on tcp."
        step = 'run_fabtests(c, compiler=compiler, mode="dbg", provider="tcp", suite="unit")'
    elif project == "ucx":
        settings, task = _UCX.format(**facts), ""
        purpose = "Build UCX, and run its hello world."
        step = 'namespace["ucx.run-ucp-hello"](c, compiler=compiler)'
    elif checkout.has_check():
        lenient = not checkout.lists_tests()
        remark = "  # no Makefile.am lists TESTS" * lenient
        words = "make-check" + " --allow-empty" * lenient
        settings, task = (
            _OTHER.format(**facts, job="check", task=words, remark=remark),
            "make_check",
        )
        purpose = "Start a fresh report, build, and run `make check`."
        step = f"make_check(c, compiler=compiler{', allow_empty=True' * lenient})"
    else:
        remark = "  # Makefile.in has no check target"
        settings, task = _OTHER.format(**facts, job="build", task="build", remark=remark), "build"
        purpose, step = "Start a fresh report, and build.", "build(c, compiler=compiler)"
    imports = ", ".join(sorted(filter(None, ["namespace", "new_report", task])))
    tasks = _TASKS.format(imports=imports, compiler=compilers[0], purpose=purpose, step=step)
    noxfile = _NOXFILE.format(
        imports="" if project in KNOWN else "import nox\n\n",
        default="" if project in KNOWN else 'nox.options.sessions = ["job"]\n',
    )
    register = "from fabci.sessions import register\n\nregister()\n"
    register += "" if project in KNOWN else "# and run them with: nox -s job\n"
    # The default project needs nothing said.
    names_it = rf"""(?m)^[\s\ufeff]*project\s*=\s*["']{re.escape(project)}["']"""
    named = "" if project == "libfabric" else names_it
    return [
        File(FILE_NAME, _DIRECTIVE + settings, named, _DIRECTIVE + settings, _MERGE),
        File(SHIPPED.name, schema := SHIPPED.read_text(), re.escape(schema)),
        File("tasks.py", tasks, r"fabci\.tasks", _ADD_TASKS),
        File("noxfile.py", noxfile, r"fabci\.sessions", register),
    ]
