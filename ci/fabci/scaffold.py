"""`fabci init`: writes the files that a checkout needs to use fabci, and never overwrites one.

This module may import `pipelines` and the layers below it.
"""

import json
import os
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.checkouts import BUILD_FILES, build_file_in, name_in, new_recipe_name, plain_name
from fabci.config.files import FILE_NAME
from fabci.config.json_schema import SHIPPED
from fabci.config.project import NO_CHECK
from fabci.model.errors import UsageError
from fabci.pipelines.steps.change import declared_package
from fabci.starter_settings import FIRST_FILES, ProjectCheckout

_KNOWN_PROJECTS = ("libfabric", "ucx")
"""The projects for which fabci ships test suites."""
_CONFIGURE = "configure.ac"
_NOT_A_NAME = re.compile(r"[/(]|\.(c|cc|cpp|h|in|am)$|^m4_")
"""Matches a first argument of AC_INIT that is a source file, as in old scripts, or a macro."""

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

from fabci.sessions import register

register()
'''
_MERGE = "Add to it, with `project` above its first table, and no table twice"
_ADD_TASKS = """\
from fabci.tasks import namespace  # in place of any `ns` or `namespace` of your own

namespace.add_task(YOUR_TASK)  # for each task of your own, or `inv` will not find it
"""


def find_checkout(here: Path, recipes: Collection[str]) -> ProjectCheckout:
    """Return the project around `here`, searching up to the top of the repository.

    The nearest configure.ac counts, unless libfabric or UCX encloses it, as with fabtests. Other
    build systems have a file in each directory, so there the outermost counts.
    """
    lineage = [here, *here.parents]
    top = next((i for i, directory in enumerate(lineage) if (directory / ".git").exists()), None)
    lineage = lineage[: (top or 0) + 1]
    for root in lineage:
        if (name := plain_name(_declared_in_configure(root))) in _KNOWN_PROJECTS:
            return ProjectCheckout(root, name, "autotools")
    files = list(filter(None, map(build_file_in, lineage)))
    if not files and top is None and any(here.iterdir()):
        raise UsageError(
            f"{here} is in no git repository, and has no configure.ac, CMakeLists.txt, meson.build "
            "or Makefile. Run init in your project, or in an empty directory"
        )
    if not files:
        return ProjectCheckout(lineage[-1], new_recipe_name("", lineage[-1], recipes), None)
    configured = [file for file in files if file.name == _CONFIGURE]
    generated = [file for file in reversed(files) if BUILD_FILES[file.name] != "make"]
    file = [*configured, *generated, files[-1]][0]
    root, system = file.parent, BUILD_FILES[file.name]
    declared = _declared_in_configure(root) or name_in(root, system)
    return ProjectCheckout(root, new_recipe_name(declared, root, recipes), system)


def _declared_in_configure(root: Path) -> str:
    declared = declared_package(_read_if_present(root / _CONFIGURE)).name
    return "" if _NOT_A_NAME.search(declared) else declared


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
    project, compilers = checkout.project, checkout.compilers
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
    elif checkout.check() == NO_CHECK:
        settings, task = checkout.settings(), "build"
        purpose, step = "Start a fresh report, and build.", "build(c, compiler=compiler)"
    else:
        settings, task = checkout.settings(), "run_tests"
        purpose = "Start a fresh report, build, and run the tests."
        step = "run_tests(c, compiler=compiler)"
    imports = ", ".join(sorted(filter(None, ["namespace", "new_report", task])))
    tasks = _TASKS.format(imports=imports, compiler=compilers[0], purpose=purpose, step=step)
    register = "from fabci.sessions import register\n\nregister()\n"
    # libfabric is the default project, so existing settings need not name it.
    names_it = rf"""(?m)^[\s\ufeff]*project\s*=\s*["']{re.escape(project)}["']"""
    named = "" if project == "libfabric" else names_it
    return [
        StarterFile(FILE_NAME, _DIRECTIVE + settings, named, _DIRECTIVE + settings, _MERGE),
        StarterFile(SHIPPED.name, schema := SHIPPED.read_text(), re.escape(schema)),
        StarterFile("tasks.py", tasks, r"fabci\.tasks", _ADD_TASKS),
        StarterFile("noxfile.py", _NOXFILE, r"fabci\.sessions", register),
        *(StarterFile(*one) for one in FIRST_FILES.items() if not checkout.system),
    ]


def scaffold(here: Path, recipes: Collection[str], *, dry_run: bool) -> Iterator[str]:
    """Create the files that the checkout lacks, and yield a message about each file."""
    checkout = find_checkout(here, recipes)
    if not checkout.system:
        yield f"{checkout.root} has no build files, so it gets a Makefile and a first test"
    elif checkout.project not in _KNOWN_PROJECTS and checkout.check() == NO_CHECK:
        yield f"{checkout.root} is a checkout of {checkout.project}, in which init found no tests"
    else:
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
