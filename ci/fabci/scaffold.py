"""`fabci init`: writes the files that a checkout needs to use fabci, and never overwrites one.

This module may import `pipelines` and the layers below it.
"""

import json
import os
import re
import shutil
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.snapshot import source_files
from fabci.config.files import FILE_NAME
from fabci.config.json_schema import SHIPPED
from fabci.model.errors import UsageError
from fabci.pipelines.steps.change import declared_package

_KNOWN_PROJECTS = ("libfabric", "ucx")
"""The projects for which fabci ships test suites."""
_CONFIGURE = "configure.ac"
_NOT_A_NAME = re.compile(r"[/(]|\.(c|cc|cpp|h|in|am)$|^m4_")
"""Matches a first argument of AC_INIT that is a source file, as in old scripts, or a macro."""
_TESTS = re.compile(r"^\s*TESTS\s*\+?=", re.MULTILINE)
_CHECK = re.compile(r"^(?:[\w-]+[ \t]+)*check(?:[ \t]+[\w-]+)*[ \t]*:", re.MULTILINE)

_DIRECTIVE = f"#:schema ./{SHIPPED.name}\n"
_PIPELINE = """\
# With this, `inv run-pipeline` does what {project}'s own CI does for a pull request.
# pipeline.use = "{project}"
"""
_LIBFABRIC = """\
project = "libfabric"

{pipeline}
# `nox` runs fabtests for each combination.
[matrix]
compilers = {compilers}
modes = ["reg", "dbg"]
providers = ["tcp", "udp"]
ucx_modes = []
"""
_UCX = """\
project = "ucx"

{pipeline}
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
class ProjectCheckout:
    """The source tree of an autotools project."""

    root: Path
    project: str
    """The name of the project's recipe."""

    def lists_tests(self) -> bool:
        """Return whether any Automake file sets TESTS."""
        fragments = (name for name in source_files(self.root) if name.endswith((".am", ".mk")))
        return any(_TESTS.search(_read_if_present(self.root / name)) for name in fragments)

    def has_check(self) -> bool:
        """Return whether the project has a `make check` target."""
        return any(
            (self.root / f"{name}.am").exists()
            or _CHECK.search(_read_if_present(self.root / f"{name}.in"))
            for name in ("Makefile", "makefile", "GNUmakefile")
        )


def find_checkout(here: Path, recipes: Collection[str]) -> ProjectCheckout:
    """Return the project around `here`, searching up to the top of the repository.

    The nearest configure.ac counts, unless libfabric or UCX encloses it, as with fabtests.
    """
    lineage = [here, *here.parents]
    top = next((i for i, directory in enumerate(lineage) if (directory / ".git").exists()), 0)
    roots = [directory for directory in lineage[: top + 1] if (directory / _CONFIGURE).is_file()]
    if not roots:
        raise UsageError(
            f"{here} has no {_CONFIGURE}. Run init in a checkout of libfabric, UCX or another "
            "autotools project. Any other project needs a recipe in a fabci.toml of your own"
        )
    for root in roots:
        if (name := _name(root)) in _KNOWN_PROJECTS:
            return ProjectCheckout(root, name)
    name = _name(roots[0]) or _recipe_name(roots[0].name) or "project"
    # Under the name of a shipped recipe, it would get that one's flags and needs.
    return ProjectCheckout(roots[0], f"{name}-checkout" if name in recipes else name)


def _name(root: Path) -> str:
    declared = declared_package(_read_if_present(root / _CONFIGURE)).name
    return "" if _NOT_A_NAME.search(declared) else _recipe_name(declared)


def _recipe_name(name: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")


def _read_if_present(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


@dataclass(frozen=True)
class StarterFile:
    """A file that `init` writes, and the advice to give if it exists already."""

    name: str
    text: str
    configured_pattern: str = ""
    """An existing file that matches this regular expression needs no change."""
    addition: str = ""
    """The text that the user should add to any other existing file."""
    instruction: str = "Add to it"


def files_for(checkout: ProjectCheckout) -> list[StarterFile]:
    """Return the files that suit this project and the compilers that are installed."""
    project = checkout.project
    compilers = [name for name in ("gcc", "clang") if shutil.which(name)] or ["gcc"]
    facts = {"project": project, "compilers": json.dumps(compilers)}
    facts["pipeline"] = _PIPELINE.format(project=project)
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
        imports="" if project in _KNOWN_PROJECTS else "import nox\n\n",
        default="" if project in _KNOWN_PROJECTS else 'nox.options.sessions = ["job"]\n',
    )
    register = "from fabci.sessions import register\n\nregister()\n"
    register += "" if project in _KNOWN_PROJECTS else "# and run them with: nox -s job\n"
    # libfabric is the default project, so existing settings need not name it.
    names_it = rf"""(?m)^[\s\ufeff]*project\s*=\s*["']{re.escape(project)}["']"""
    named = "" if project == "libfabric" else names_it
    return [
        StarterFile(FILE_NAME, _DIRECTIVE + settings, named, _DIRECTIVE + settings, _MERGE),
        StarterFile(SHIPPED.name, schema := SHIPPED.read_text(), re.escape(schema)),
        StarterFile("tasks.py", tasks, r"fabci\.tasks", _ADD_TASKS),
        StarterFile("noxfile.py", noxfile, r"fabci\.sessions", register),
    ]


def scaffold(here: Path, recipes: Collection[str], *, dry_run: bool) -> Iterator[str]:
    """Create the files that the checkout lacks, and yield a message about each file."""
    checkout = find_checkout(here, recipes)
    yield f"{checkout.root} is a checkout of {checkout.project}"
    for file in files_for(checkout):
        path = _conflicting_path(checkout.root / file.name)
        shown = os.path.relpath(path, here)
        if os.path.lexists(path) or not (dry_run or _create(path, file.text)):
            yield _existing_file_message(path, shown, file)
        elif not dry_run:
            yield f"wrote {shown}"
        else:
            yield f"would write {shown}" + (_indented(file.text) if file.addition else "")
    if not dry_run:
        offer = f" `inv run-pipeline --use {checkout.project}` runs the checks of a pull request."
        yield "Next: `inv build`, `nox -l` and `nox`." + offer * (
            checkout.project in _KNOWN_PROJECTS
        )


def _conflicting_path(path: Path) -> Path:
    """Return `path`, or the `tasks` package that a new tasks.py would hide from Invoke."""
    package = path.with_name("tasks") / "__init__.py"
    hides = path.name == "tasks.py" and not os.path.lexists(path) and os.path.lexists(package)
    return package if hides else path


def _create(path: Path, text: str) -> bool:
    """Write a new file. Returns False if another process has created it meanwhile."""
    try:
        file = path.open("x", encoding="utf-8")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(text)
    except OSError as error:
        path.unlink()  # Otherwise the next `init` would keep the partial file.
        raise OSError(error.errno, error.strerror, str(path)) from None
    return True


def _existing_file_message(path: Path, shown: str, file: StarterFile) -> str:
    if not path.is_file():
        what = "a link to nothing" if not path.exists() else "not a file"
        return f"kept {shown}, which is {what}. Remove it and run init again"
    if re.search(file.configured_pattern, path.read_text("utf-8", "replace")):
        return f"kept {shown}"
    if not file.addition:
        return f"kept {shown}, which is not this fabci's. To renew it: fabci schema > {shown}"
    return f"kept {shown}. {file.instruction}{_indented(file.addition)}"


def _indented(text: str) -> str:
    return ":\n\n" + textwrap.indent(text, "    ")
