"""The result of resolving recipes or easyconfigs: the packages to build, in order."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.config.settings import Settings


@dataclass(frozen=True)
class PackageBuild:
    """One package that a job has to build."""

    name: str
    """The name of the job."""
    spec: str
    """A recipe's name, or the path of an easyconfig."""
    needs: Sequence[str]
    """The names of the packages that must be built first."""
    add_opts: Sequence[str] = ()
    """The options that only this package takes."""
    task: Sequence[str] = ()
    """The arguments with which fabci builds it, if it is a recipe."""


@dataclass(frozen=True)
class Resolution:
    """The packages to build, and what their jobs have in common."""

    packages: Sequence[PackageBuild]
    installed: Sequence[str]
    """The names of the packages that were asked for and are installed already."""
    settings: Settings
    """The settings, with EasyBuild's own job options added to `[submit]`."""
    options: str
    """Shell text: the options that all the jobs take."""
    template: str
    """The default template for a job's shell code."""
    env: Mapping[str, str] = field(default_factory=dict)
    log_variable: str = ""
    """The name of a variable to set to each job's `output_dir`, if any."""


def unused_name(name: str, taken: Container[str]) -> str:
    """Add `+2`, `+3` and so on to a name that is taken, as by another build of the same package."""
    number, candidate = 1, name
    while candidate in taken:
        number += 1
        candidate = f"{name}+{number}"
    return candidate
