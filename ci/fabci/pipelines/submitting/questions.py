"""What passes between fabci and the process in which it consults EasyBuild."""

from msgspec import Struct

Option = tuple[str, str | None]
"""A long option, and its value if it has one."""


class Question(Struct, frozen=True):
    specs: list[str]
    options: list[str]
    robot: list[str]
    force: bool
    retain_all_deps: bool
    prepare: bool
    pre_create_installdir: bool


class Easyconfig(Struct, frozen=True):
    name: str
    path: str
    module: str
    needs: list[str]
    """Modules, less the external ones."""
    hidden: bool
    text: str | None
    """Of a file that EasyBuild has just made, which goes when the process does."""


class Answer(Struct):
    easyconfigs: list[Easyconfig] = []
    installed: list[str] = []
    options: list[Option] = []
    robot: list[str] = []
    has_log_directory: bool = False
    cores: int | None = None
    hours: int | None = None
    command: str | None = None
    output_dir: str | None = None
    problem: str = ""
    is_usage: bool = True
    """The problem is with what was asked, and not with the machine."""
