"""Small easyconfigs, and an EasyBuild that keeps to a workspace and downloads nothing."""

import importlib.util
import shutil
from pathlib import Path

from tests.lab.workspace import lacking

_COMMON = "homepage = 'https://example.invalid'\ndescription = 'For a test'\n"
_BUNDLE = "easyblock = 'Bundle'\n"
_TOOLCHAIN = "easyblock = 'Toolchain'\n"
_PROGRAM = """easyblock = 'Binary'
sources = ['%(name)s-%(version)s.c']
source_urls = ['file://{upstream}']
install_cmd = 'mkdir %(installdir)s/bin && cc -o %(installdir)s/bin/%(name)s *.c'
sanity_check_paths = {{'files': ['bin/%(name)s'], 'dirs': []}}
sanity_check_commands = {commands!r}
"""


def easyconfig(ws, name, version, body=_BUNDLE, *, toolchain=None, suffix="", needs="[]"):
    chain = "{{'name': {!r}, 'version': {!r}}}".format(*toolchain) if toolchain else "SYSTEM"
    text = f"{body}name = {name!r}\nversion = {version!r}\nversionsuffix = {suffix!r}\n{_COMMON}"
    stem = "-".join([name, version, *(toolchain or ())]) + suffix
    return ws.write(f"ecs/{stem}.eb", f"{text}toolchain = {chain}\ndependencies = {needs}\n")


def program(ws, name, version, *, needs="[]", commands=()):
    """Its source is in a directory that stands for its download site."""
    source = f'#include <stdio.h>\nint main(void) {{ return puts("{name} {version}") < 0; }}\n'
    upstream = ws.write(f"upstream/{name}-{version}.c", source).parent
    body = _PROGRAM.format(upstream=upstream, commands=list(commands))
    return easyconfig(ws, name, version, body, needs=needs)


def install_module(ws, name):
    ws.write(f"eb/modules/all/{name}", "#%Module\n")


def use_easybuild(ws):
    """Writes the easyconfigs. Of them, the two toolchains GCC and foss are installed."""
    if not importlib.util.find_spec("easybuild"):
        lacking("EasyBuild")
    found = [shutil.which("modulecmd.tcl"), *Path("/usr/lib").glob("*/modulecmd.tcl")]
    if not (modulecmd := next(filter(None, found), None)):
        lacking("Environment Modules")
    ws.env = {name: value for name, value in ws.env.items() if not name.startswith("EASYBUILD_")}
    ws.env |= {
        "EASYBUILD_PREFIX": str(ws.path / "eb"),
        "EASYBUILD_CONFIGFILES": str(ws.write("easybuild.cfg", "")),
        "EASYBUILD_MODULES_TOOL": "EnvironmentModules",
        "EASYBUILD_MODULE_SYNTAX": "Tcl",
        "EASYBUILD_EXTRA_SOURCE_URLS": f"file://{ws.path}/upstream",  # in place of its own mirror
        "EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES": "1",
        "MODULES_CMD": str(modulecmd),
        "MODULEPATH": str(ws.path / "eb/modules/all"),
    }
    easyconfig(ws, "GCC", "4.6.3", _TOOLCHAIN)
    easyconfig(ws, "foss", "2018a", _TOOLCHAIN)
    easyconfig(ws, "intel", "2018a", _TOOLCHAIN)
    outside = "[('intel', '2018a'), ('site/1.0', EXTERNAL_MODULE)]"
    easyconfig(ws, "toy", "0.0", suffix="-deps", needs=outside)
    hidden = "[('toy', '0.0', '-deps', SYSTEM)]"
    body = f"{_BUNDLE}hiddendependencies = {hidden}\n"
    easyconfig(ws, "gzip", "1.4", body, toolchain=("GCC", "4.6.3"), needs=hidden)
    easyconfig(ws, "gzip", "1.5", toolchain=("foss", "2018a"))
    program(ws, "toy", "0.0")
    program(ws, "game", "1.0", needs="[('toy', '0.0')]", commands=["toy", "game"])
    install_module(ws, "GCC/4.6.3")
    install_module(ws, "foss/2018a")
    return ws
