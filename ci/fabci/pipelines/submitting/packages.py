"""What recipes and easyconfigs both come to: software to build, in order."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.config.settings import Settings


@dataclass(frozen=True)
class PackageBuild:
    name: str
    """Of its job."""
    spec: str
    """A recipe's name, or the path of an easyconfig."""
    needs: Sequence[str]
    """Names of packages that come before it."""
    add_opts: Sequence[str] = ()
    """The options that only this one takes."""
    task: Sequence[str] = ()
    """The arguments with which fabci builds it, if it is a recipe."""


@dataclass(frozen=True)
class Resolution:
    packages: Sequence[PackageBuild]
    installed: Sequence[str]
    """Names of those that were asked for, and are left out."""
    settings: Settings
    """With what EasyBuild's own job options add to `[submit]`."""
    options: str
    """Shell text: the options that all the jobs take."""
    template: str
    env: Mapping[str, str] = field(default_factory=dict)
    log_variable: str = ""
    """Is set to each job's `output_dir`."""


def unused_name(name: str, taken: Container[str]) -> str:
    """Two packages may differ in what their names do not show."""
    number, candidate = 1, name
    while candidate in taken:
        number += 1
        candidate = f"{name}+{number}"
    return candidate
