"""Builds libfabric and fabtests for the device memory that the tests ask for, and checks a prefix.

Without that support, fabtests skip every pair. A fabtests that does not know a device's name at
all prints a line, and then tests host memory.
"""

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fabci.builds.sources import checkout_around
from fabci.config.settings import Settings
from fabci.config.suites import Fabtests
from fabci.model.errors import UsageError

# The programs list the names that their -D takes in their usage text.
_NAMES_IN_USAGE = re.compile(rb"Specify device interface: ([^\0\n(]*)")
_PROGRAMS = ("fi_rdm_pingpong", "fi_rdm")


@dataclass(frozen=True)
class _Device:
    library: str
    """The name of its runtime library, which appears only in binaries built for the device."""
    since: str
    """The first fabtests whose -D takes the device's name."""
    variable: str = ""
    """This and the next two fields lead to the toolkit's directory, and are tried in order."""
    compiler: str = ""
    usual_directory: str = ""


_DEVICES = {
    "cuda": _Device("libcudart.so", "1.12", "CUDA_HOME", "nvcc", "/usr/local/cuda"),
    "ze": _Device("libze_loader.so", "1.11"),
    "rocr": _Device("libhsa-runtime64.so", "2.5", "ROCM_PATH", "hipcc", "/opt/rocm"),
    "neuron": _Device("libnrt.so", "1.15", usual_directory="/opt/aws/neuron"),
    "synapseai": _Device("libSynapse.so", "1.22"),
}


def requested_devices(options: Fabtests) -> list[str]:
    """Return each kind of device memory that --memory or fabtests' own -D asks for."""
    words = iter([*options.server_args, *options.client_args])
    names = [word[2:].strip() or next(words, "") for word in words if word.startswith("-D")]
    own = [] if options.memory == "host" else [options.device]
    return list(dict.fromkeys([*own, *filter(None, map(str.lower, names))]))


def _known_devices(options: Fabtests) -> list[str]:
    """A newer fabtests may have devices that fabci does not know, and cannot build for."""
    return [name for name in requested_devices(options) if name in _DEVICES]


def device_flags(options: Fabtests, user_flags: Sequence[str]) -> list[str]:
    """Return configure's flag for each requested device, unless the user's flags have it."""
    flags = []
    for name in _known_devices(options):
        flag, refusal = f"--with-{name}", f"--without-{name}"
        given = [one for one in user_flags if one.partition("=")[0] in (flag, refusal)]
        if given and given[-1] in (refusal, f"{flag}=no"):
            raise UsageError(f"cannot test {name} memory with a build that has {given[-1]}")
        if not given:
            directory = _toolkit(_DEVICES[name])
            flags.append(f"{flag}={directory}" if directory else flag)
    return flags


def _toolkit(device: _Device) -> str | None:
    """Find a device's toolkit. None leaves it to the compiler's own search paths."""
    if directory := os.environ.get(device.variable):
        return directory
    compiler = shutil.which(device.compiler) if device.compiler else None
    places = [Path(compiler).resolve().parents[1]] if compiler else []
    places += [Path(device.usual_directory)] if device.usual_directory else []
    found = (place for place in places if place != Path("/usr") and (place / "include").is_dir())
    return next(map(str, found), None)


def check_before_building(settings: Settings) -> None:
    """Raise UsageError if the prefix, or the release that will be built, lacks a device."""
    if not requested_devices(settings.fabtests):
        return
    if prefix := settings.fabtests.prefix:
        check_prefix(settings.fabtests, Path(prefix))
    elif settings.project == "libfabric" and not settings.source:
        is_checkout = checkout_around("libfabric", any_name=False)
        ref = settings.ref or ("" if is_checkout else settings.recipes["libfabric"].ref) or ""
        release = re.match(r"v(\d+\.\d+)\.", ref)
        for name in _known_devices(settings.fabtests):
            if release and Version(release[1]) < Version(_DEVICES[name].since):
                raise _unknown_device(name, f"libfabric {ref}")


def check_source(options: Fabtests, source: Path) -> None:
    """Raise UsageError if the fabtests in a libfabric source tree do not know a device."""
    shared = source / "fabtests/common/shared.c"
    for name in requested_devices(options):
        if shared.is_file() and f'"{name}"'.encode() not in shared.read_bytes():
            raise _unknown_device(name, "this source")


def check_prefix(options: Fabtests, prefix: Path) -> None:
    """Raise UsageError if the fabtests or the libfabric in a prefix lack a requested device.

    This reads the files and runs nothing, so it works on a machine without the device.
    """
    programs = [path for one in _PROGRAMS if (path := prefix / "bin" / one).is_file()][:1]
    files = [*programs, *sorted(prefix.glob("lib*/libfabric.so.1"))]
    for name, path in itertools.product(requested_devices(options), files):
        content, device = path.read_bytes(), _DEVICES.get(name)
        listed = b" ".join(_NAMES_IN_USAGE.findall(content))
        if listed and name.encode() not in re.findall(rb"\w+", listed):
            raise _unknown_device(name, str(prefix))
        if device and content.startswith(b"\x7fELF") and device.library.encode() not in content:
            raise UsageError(
                f"cannot test {name} memory: {path} was built without it. Configure both libfabric "
                f"and fabtests with --with-{name}. fabci does that when it builds them"
            )


def _unknown_device(name: str, where: str) -> UsageError:
    device = _DEVICES.get(name)
    way_out = f"fabtests {device.since} or newer" if device else f"one of {', '.join(_DEVICES)}"
    return UsageError(
        f"the fabtests in {where} do not know the device {name}, and would test host memory "
        f"in its place. Use {way_out}"
    )
