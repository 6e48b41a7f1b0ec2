"""The settings for pipelines, their steps and their schedulers, and the jobs made from them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fabci.config.notations import (
    CommandLine,
    Count,
    Duration,
    Environment,
    FilePath,
    Location,
    Names,
    Pairs,
    SpackEnvironment,
    Text,
    Words,
)
from fabci.model.commands import Command
from fabci.model.errors import UsageError

PlainName = Annotated[str, Meta(pattern=r"^\w[\w.+-]*$")]


class JobSpec(Struct, frozen=True):
    """One `[[job]]`. What it leaves out comes from its hardware class, then from `[pipeline]`."""

    name: PlainName
    run: Text | None = None
    pipefail: bool | None = None
    """A shell pipeline in `run` fails if any of its commands fails."""
    task: Text | None = None
    needs: list[Text] = []
    matrix: dict[str, list[Text]] = {}
    exclude: list[dict[str, Text]] = []
    env: Environment = {}
    cell_env: dict[str, Environment] = {}
    """Variables for the cells in which an axis of `matrix` has the given value."""
    tags: Names = []
    cadence: Literal["always", "change", "weekly"] = "always"
    unless: list[Pairs] = []
    """The job is left out if all the SETTING=VALUE pairs of any one entry hold."""
    directory: FilePath | None = None
    modules: Names = []
    """Environment modules to load where the job runs, after those of its hardware class."""
    spack: SpackEnvironment | None = None
    """The Spack environment to activate after the modules."""
    container: Text | None = None
    """The table under `[containers]` in whose image the job runs."""
    hardware: Text | None = None
    partition: Text | None = None
    nodes: Count | None = None
    cores: Count | None = None
    timeout: Duration | None = None
    silence: Duration | None = None
    options: Words = []
    site: Text | None = None
    retries: Annotated[int, Meta(ge=0)] | None = None
    short: bool = False
    """The job may share an allocation with other short jobs."""


class HardwareClass(Struct, frozen=True):
    """A kind of node that jobs ask for by name, and how the scheduler provides it."""

    partition: Text | None = None
    nodes: Count | None = None
    cores: Count | None = None
    options: Words = []
    site: Text | None = None
    env: Environment = {}
    modules: Names = []
    """Environment modules that its jobs load."""
    spack: SpackEnvironment | None = None
    """The Spack environment to activate after the modules."""


class Container(Struct, frozen=True):
    """A container image for jobs and builds. It has either `apptainer` or `podman`."""

    apptainer: FilePath | None = None
    """A SIF file or a sandbox directory, to run with Apptainer."""
    podman: Annotated[str, Meta(pattern=r"^\w\S*$")] | None = None
    """The name of an image, to run with Podman. It is pulled if the machine lacks it."""
    mounts: list[FilePath] = []
    """More directories that the container sees at their own paths."""
    options: Words = []
    """More arguments for `apptainer exec` or `podman run`."""
    modules: Names = []
    """Environment modules that provide Apptainer or Podman."""
    fabci: Text | None = None
    """The image's own fabci, for a job's `task`. By default this one is mounted."""


class Site(Struct, frozen=True):
    """Another cluster, reached through its login node."""

    host: Text | None = None
    identity: FilePath | None = None
    directory: Annotated[str, Meta(pattern=r"^/[\w/.+@-]*$")] | None = None
    config: Text | None = None
    fabci: Text = "fabci"
    scheduler: Literal["local", "slurm"] = "local"


class Step(Struct, frozen=True):
    """A task that the controller runs itself, with the pipeline's settings and report."""

    task: CommandLine
    when: Literal["always", "weekly", "release"] = "always"


class Pipeline(Struct, frozen=True):
    """How a pipeline's jobs are selected, scheduled and limited."""

    use: PlainName | None = None
    scheduler: Text = "local"
    """`local`, `slurm`, `pbs`, or a scheduler that a plug-in registers."""
    select: list[Text] = []
    tags: Names = []
    jobs: Count | None = None
    retries: Annotated[int, Meta(ge=0)] = 0
    timeout: Duration | None = None
    weekly_timeout: Duration | None = None
    silence: Duration | None = None
    queue_timeout: Duration = 86400.0
    outage: Duration = 900.0
    poll: Duration = 10.0
    result_delay: Duration = 90.0
    """How long a shared file system may take to show the result of a batch job that has ended."""
    pack: Count = 20
    stream: bool = True
    pipefail: bool = True
    examine_change: bool = False
    supersede: Text | None = None
    keep: Duration = 7 * 86400.0
    partitions: dict[str, Text] = {}
    """A site's own names for the partitions that a pipeline names."""
    before: list[Step] = []
    after: list[Step] = []


class Job(Struct, frozen=True, omit_defaults=True):
    """A job that is ready to be scheduled: one cell of a `[[job]]`, with its defaults filled in."""

    name: str
    argv: list[str]
    needs: list[str] = []
    env: dict[str, str] = {}
    directory: str = ""
    """Empty means where fabci was started."""
    is_task: bool = False
    """`argv` follows the name of fabci's own program."""
    axes: dict[str, str] = {}
    """Its cell of the matrix."""
    has_report: bool = False
    """Its task always writes a report, so the job cannot pass without one."""
    tags: list[str] = []
    partition: str = ""
    nodes: int = 1
    cores: int = 0
    """The cores on each node. 0 means one core for a command, and a whole node for a task."""
    timeout: float | None = None
    silence: float | None = None
    options: list[str] = []
    site: str = ""
    retries: int = 0
    short: bool = False
    modules: list[str] = []
    spack: str | None = None
    container: Container | None = None
    container_name: str = ""

    @property
    def command_line(self) -> str:
        argv = ["fabci", *self.argv] if self.is_task else self.argv
        return f"{Command(argv, self.env)}{self.surroundings}"

    @property
    def surroundings(self) -> str:
        """A shell comment that names the job's container, modules and Spack environment, if any."""
        image = self.container and (self.container.apptainer or self.container.podman)
        named = {"container": image, "modules": " ".join(self.modules), "Spack": self.spack}
        text = "; ".join(f"{what}: {name}" for what, name in named.items() if name)
        return text and f"  # {text}"

    @property
    def takes_whole_nodes(self) -> bool:
        return self.is_task and not self.cores


Subdirectory = Annotated[str, Meta(pattern=r"^(?!/)(?!(.*/)?\.\.(/|$))(?![./]*$)[^\n]+$")]
"""A path that is relative, has no `..`, and is not the directory itself."""


class ChangeRules(Struct, frozen=True):
    """Where a change and its target branch are, and what the changed files mean for a run."""

    repo: FilePath | None = None
    target: Text = "main"
    base: Text | None = None
    """A ref of `repo` that stands for the target branch."""
    upstream: Location | None = None
    skip: Names | None = None
    """By default, this and `release` depend on the kind of project."""
    release: Names | None = None
    providers: Names = []
    """The providers under test. A change to another hardware provider then needs no tests."""


class Mail(Struct, frozen=True):
    """The mail server, sender and recipients of a pipeline's summary."""

    host: Text | None = None
    port: Annotated[int, Meta(ge=1)] | None = None
    security: Literal["starttls", "ssl", "none"] = "starttls"
    ca_file: FilePath | None = None
    user: Text | None = None
    sender: Text | None = None
    to: Names = []
    title: Text | None = None
    attach: bool = True
    timeout: Duration = 60.0


class Summaries(Struct, frozen=True):
    """The git repository in which a pipeline's summaries are archived."""

    repository: Location | None = None
    branch: Text | None = None
    directory: Subdirectory = "summaries"
    attempts: Count = 10


class Workspace(Struct, frozen=True):
    """The directory in which a pipeline works, and what is removed from it afterwards."""

    root: FilePath | None = None
    ci_resources: Location | None = None
    parts: list[Subdirectory] = []
    keep_report: bool = True


def target_branch(rules: ChangeRules) -> str:
    return plain_ref(rules.target.removeprefix("refs/heads/"))


def plain_ref(ref: str) -> str:
    """Return `ref`, or raise UsageError if git would take it for an option, refspec or range."""
    if ref.startswith(("-", "+")) or ".." in ref or any(c in ":*" or c <= " " for c in ref):
        raise UsageError(f'"{ref}" is not a git ref')
    return ref


class Submit(Struct, frozen=True):
    """The options of `submit-jobs`, which runs builds as batch jobs."""

    specs: list[Text] = []
    """Recipes, or easyconfig files. Empty means the settings' project."""
    robot: list[FilePath] = []
    options: Words = []
    """More arguments for `fabci build`, or for EasyBuild's `eb`."""
    force: bool = False
    retain_all_deps: bool = False
    cores: Count | None = None
    walltime: Duration | None = None
    output_dir: FilePath | None = None
    prepare: bool = True
    pre_create_installdir: bool = True
    command: Text | None = None
    template: Text | None = None
