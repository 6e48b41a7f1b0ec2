"""Resolves easyconfigs with EasyBuild's own code. Run as `python -m MODULE REQUEST REPLY`.

Both arguments are JSON files. This needs a process of its own, because EasyBuild keeps its settings
in globals and changes the environment, the working directory and the logging module.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fabci.model.errors import FabciError, InfrastructureError, UsageError

EasybuildOption = tuple[str, str | None]
"""A long option, and its value if it has one."""

_BUILD_NOTHING = ("dry_run", "dry_run_short", "extended_dry_run", "missing_modules", "fetch")


class EasybuildRequest(Struct, frozen=True):
    """The easyconfigs to resolve, and the settings from `[submit]` that affect that."""

    specs: list[str]
    options: list[str]
    robot: list[str]
    force: bool
    retain_all_deps: bool
    prepare: bool
    pre_create_installdir: bool


class Easyconfig(Struct, frozen=True):
    """An easyconfig that has to be built."""

    name: str
    path: str
    module: str
    needs: list[str]
    """The modules that it depends on, without external ones."""
    hidden: bool
    text: str | None
    """The file's contents if EasyBuild generated it, since the file is removed with the process."""


class EasybuildReply(Struct):
    """The easyconfigs in build order and EasyBuild's job options, or else a `problem`."""

    easyconfigs: list[Easyconfig] = []
    installed: list[str] = []
    options: list[EasybuildOption] = []
    robot: list[str] = []
    has_log_directory: bool = False
    cores: int | None = None
    hours: int | None = None
    command: str | None = None
    output_dir: str | None = None
    problem: str = ""
    is_usage: bool = True
    """The problem lies in the request, and not in the machine."""


def _query_easybuild(request: EasybuildRequest, scratch: Path) -> EasybuildReply:
    from easybuild.framework.easyconfig.tools import skip_available
    from easybuild.tools.config import DEFAULT_JOB_EB_CMD
    from easybuild.tools.modules import modules_tool
    from easybuild.tools.options import set_up_configuration
    from easybuild.tools.robot import resolve_dependencies

    here = str(Path.cwd())
    ours = [f"--tmpdir={scratch}", "--disable-job"]
    ours += [] if request.pre_create_installdir else ["--disable-pre-create-installdir"]
    parsed, configuration = set_up_configuration([*request.options, *ours], silent=True)
    options, robot = parsed.options, configuration[3]
    for word in parsed.args:
        raise UsageError(f'--options: "{word}" is not an option. Name easyconfigs with --spec')
    for name in (name for name in _BUILD_NOTHING if getattr(options, name)):
        flag = "--" + name.replace("_", "-")
        raise UsageError(f"with EasyBuild's {flag}, jobs would pass and build nothing")
    # The list is changed in place, because EasyBuild's settings refer to it.
    robot[:0] = request.robot
    named = (Path(spec).absolute() for spec in request.specs if Path(spec).exists())
    robot += [str(path if path.is_dir() else path.parent) for path in named]

    modules = modules_tool()
    asked = wanted = _read(request.specs, configuration, modules)
    if not (request.force or request.retain_all_deps or options.force or options.rebuild):
        wanted = skip_available(asked, modules)
    kept = {one["full_mod_name"] for one in wanted}
    installed = [_job_name(one) for one in asked if one["full_mod_name"] not in kept]
    ordered = resolve_dependencies(wanted, modules, retain_all_deps=request.retain_all_deps)
    reply = EasybuildReply(
        [_describe(one, scratch) for one in ordered],
        installed,
        list(_long_options(request.options, parsed.parser)),
        [path for path in dict.fromkeys(robot) if scratch not in Path(path).parents],
        has_log_directory=bool(options.tmp_logdir),
        cores=options.job_cores,
        hours=options.job_max_walltime,
        command=None if options.job_eb_cmd == DEFAULT_JOB_EB_CMD else options.job_eb_cmd,
        output_dir=None if options.job_output_dir == here else options.job_output_dir,
    )
    for one in ordered if request.prepare else ():
        _fetch(one)
    return reply


def _read(specs: Sequence[str], configuration: Any, modules: Any) -> Any:
    """Parse the easyconfigs that were asked for, and apply the `--try` options to them."""
    from easybuild.framework.easyconfig.tools import det_easyconfig_paths, parse_easyconfigs
    from easybuild.framework.easyconfig.tweak import tweak

    changes, is_trying, directories = configuration[0], configuration[6], configuration[8]
    found, _ = parse_easyconfigs([(path, False) for path in det_easyconfig_paths(list(specs))])
    if not found:
        raise UsageError(f"there is no easyconfig in {', '.join(specs)}")
    return tweak(found, changes, modules, directories) if is_trying and changes else found


def _job_name(one: Any) -> str:
    from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version

    return f"{one['ec']['name']}-{det_full_ec_version(one['ec'])}"


def _describe(one: Any, scratch: Path) -> Easyconfig:
    from easybuild.framework.easyconfig.easyconfig import ActiveMNS

    path = Path(one["spec"]).absolute()
    own = (need for need in one["ec"].all_dependencies if not need.get("external_module"))
    needs = [ActiveMNS().det_full_module_name(need) for need in own]
    text = path.read_text("utf-8") if scratch in path.parents else None
    return Easyconfig(
        _job_name(one), str(path), one["full_mod_name"], needs, bool(one["hidden"]), text
    )


def _fetch(one: Any) -> None:
    """Download an easyconfig's sources. The job verifies their checksums.

    Doing this here, one at a time, keeps two jobs from downloading the same file.
    """
    from easybuild.framework.easyblock import get_easyblock_instance
    from easybuild.tools.build_log import EasyBuildError

    block = get_easyblock_instance(one)
    try:
        block.update_config_template_run_step()
        block.fetch_step(skip_checksums=True)
    except (EasyBuildError, OSError) as problem:
        cause = getattr(problem, "msg", problem)
        raise InfrastructureError(f"cannot prepare {_job_name(one)}: {cause}") from None
    block.close_log()
    Path(block.logfile).unlink(missing_ok=True)


def _long_options(words: Sequence[str], parser: Any) -> Iterator[EasybuildOption]:
    """Yield the long form of each option that the parser has accepted.

    EasyBuild can list them itself, but it quotes `'` wrongly.
    """
    rest = list(words)
    while rest:
        word, value = rest.pop(0), None
        if word == "--":
            continue
        if re.fullmatch(r"-[a-zA-Z]{2,}", word):
            rest[:0] = [f"-{letter}" for letter in word[1:]]
            continue
        if word.startswith("--"):
            given, equals, attached = word.partition("=")
            name, value = parser._match_long_opt(given), attached if equals else None
        else:
            name, value = parser.get_option(word[:2]).get_opt_string(), word[2:] or None
        option = parser.get_option(name)
        if value is None and option.takes_value() and rest:
            is_optional = not option.nargs
            value = None if is_optional and rest[0].startswith("-") else rest.pop(0)
        yield name, value


def _reply_to(request: EasybuildRequest, scratch: Path) -> EasybuildReply:
    try:
        from easybuild.tools.build_log import EasyBuildError
    except ImportError:
        install = f"{sys.executable} -m pip install 'fabci[easybuild]'"
        return EasybuildReply(problem=f"easyconfigs need EasyBuild. Run: {install}", is_usage=False)
    try:
        return _query_easybuild(request, scratch)
    except EasyBuildError as problem:
        return EasybuildReply(problem=f"EasyBuild: {problem.msg}")
    except FabciError as problem:
        return EasybuildReply(problem=str(problem), is_usage=isinstance(problem, UsageError))


if __name__ == "__main__":
    _request_file, _reply_file = map(Path, sys.argv[1:])
    _request = msgspec.json.decode(_request_file.read_bytes(), type=EasybuildRequest)
    _reply_file.write_bytes(msgspec.json.encode(_reply_to(_request, _request_file.parent)))
