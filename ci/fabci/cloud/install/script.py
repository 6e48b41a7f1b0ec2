"""Assemble the installation script: the settings as variables, the .sh files, and calls to them."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.cloud.images import public_images
from fabci.config.ec2 import Install
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.model.errors import UsageError, explain
from fabci.model.secrets import Secrets

_EFA_SERVER = "https://efa-installer.amazonaws.com/"
_EFA_KEY_FINGERPRINT = "4E9091BCBB97A96B26B15E59A05480B1DD2D3CCC"
"""The key with which AWS signs the EFA installer, as the EC2 User Guide gives it."""
_LAST_INSTALLERS = {
    "alinux2": "1.49.0",
    "centos7": "1.33.0",
    "rhel7": "1.33.0",
    "ubuntu1804": "1.22.1",
}
"""The last EFA installer for each operating system that "latest" no longer supports."""
_IMPI_URL = (
    "https://registrationcenter-download.intel.com/akdlm/IRC_NAS/"
    "364c798c-4cad-4c01-82b5-e1edd1b476af/l_mpi_oneapi_p_2021.13.1.769_offline.sh"
)
_IMPI_SHA256 = "be61c4792d25bd4a1b5f7b808c06a9f4676f1b247d7605ac6d3c6cffdb8f19b7"
_URL = re.compile(r"(?:(?:https?|ftp|s3)://|file:///)[^\x00-\x1f]+")
_NO_PULL_REQUEST = "None"
"""The id that Jenkins passes when it builds a branch."""
_NCCL_STACK = ("nccl", "aws-ofi-nccl", "nccl-tests")
# Values are data, so shellcheck must not take what they hold for mistakes in quoting.
_SHELLCHECK_DISABLE = "# shellcheck disable=SC1003,SC1111,SC1112,SC2016,SC2026,SC2088,SC2089,SC2090"


@dataclass(frozen=True)
class ShellCall:
    """A call of a shell function. `file` is the .sh file that defines it, without the suffix."""

    file: str
    call: Sequence[str]


@dataclass(frozen=True)
class InstallScript:
    """A bash script that makes these calls in order."""

    steps: Sequence[ShellCall]
    variables: Mapping[str, str]
    """Only those that the script's .sh files use are written into it."""

    def text(self, is_secret: Callable[[str], bool] = lambda _: False) -> str:
        """Return the script. Values that are secret are left out, and read from the environment."""
        steps = [ShellCall("common", ["begin"]), *self.steps, ShellCall("common", ["finish"])]
        functions = "\n".join(map(shell_file, dict.fromkeys(step.file for step in steps)))
        used = set(re.findall(r"\b[A-Z][A-Z_\d]+\b", functions))
        assignments = [
            f': "${{{name}:?holds a secret, so set it in the environment}}"'
            if is_secret(value)
            else f"{name}={_quoted(value)}"
            for name, value in self.variables.items()
            if name in used
        ]
        body = [*assignments, "", *(shlex.join(step.call) for step in steps)]
        main = "\n".join(line and f"    {line}" for line in body)
        # Only the last line starts anything, so a truncated script does nothing.
        return (
            "#!/usr/bin/env bash\n# Written by fabci.\nset -euo pipefail\n\n"
            f"{functions}\n{_SHELLCHECK_DISABLE}\nmain() {{\n{main}\n}}\n\nmain </dev/null\n"
        )

    def register_secrets(self, secrets: Secrets) -> None:
        """Have the credentials in the script's URLs masked in all output."""
        for value in self.variables.values():
            secrets.learn_from_download(value)


def shell_file(name: str) -> str:
    """Return the text of a .sh file of this package, without its shellcheck directive."""
    text = Path(__file__).with_name(f"{name}.sh").read_text()
    return text.partition("\n")[2].lstrip()


def installs_fabtests(settings: Settings) -> bool:
    """Return False for tcp without the kernel module, which tests the installer's libfabric."""
    return not (selected_provider(settings).core == "tcp" and settings.install.skip_kmod)


def installs_impi(settings: Settings) -> bool:
    return settings.install.impi and settings.ec2.arch == "x86_64"


def efa_script(settings: Settings) -> InstallScript:
    """Return a script that only downloads and runs the EFA installer."""
    return InstallScript(_efa_steps(settings), _variables(settings))


def whole_script(settings: Settings) -> InstallScript:
    """Return a script that installs everything that the settings ask for."""
    steps = [*_efa_steps(settings), ShellCall("sources", ["install_build_tools"])]
    if installs_fabtests(settings):
        steps += _libfabric_steps(settings)
    if settings.ec2.gdr:
        libfabric = "libfabric" if installs_fabtests(settings) else settings.install.efa_path
        steps.append(ShellCall("nccl", ["build_nccl_stack", libfabric]))
    if installs_impi(settings):
        steps.append(ShellCall("impi", ["install_intel_mpi"]))
    return InstallScript(steps, _variables(settings))


def _efa_steps(settings: Settings) -> list[ShellCall]:
    skip_kmod = settings.install.skip_kmod
    flags = ["-k"] if skip_kmod else ["-g"] if settings.ec2.gdr else []
    return [
        ShellCall("efa", ["download_efa_installer"]),
        _verification(settings),
        ShellCall("efa", ["unpack_efa_installer"]),
        *([] if skip_kmod else [ShellCall("sles", ["allow_unsupported_modules"])]),
        ShellCall("efa", ["run_efa_installer", "-y", *flags]),
    ]


def _verification(settings: Settings) -> ShellCall:
    """Return the step that verifies the EFA installer. It comes before the archive is opened."""
    if settings.install.installer_sha256:
        return ShellCall("efa", ["check_efa_checksum"])
    if verifies_installer(settings):
        return ShellCall("signature", ["check_efa_signature"])
    return ShellCall("efa", ["warn_of_unverified_installer"])


def verifies_installer(settings: Settings) -> bool:
    """Return False for a site's own EFA installer that has no checksum."""
    url = _installer_url(settings).lower().replace("http://", "https://", 1)
    is_from_aws = url.startswith(_EFA_SERVER)
    return is_from_aws or bool(settings.install.installer_sha256)


def _installer_url(settings: Settings) -> str:
    system = _operating_system(settings)
    version = _LAST_INSTALLERS.get(system, "latest")
    # The installer of that branch's time is older than any of the public images.
    if settings.install.target_branch == "v1.8.x" and system not in public_images("x86_64"):
        version = "1.7.1"
    own = settings.install.installer_url
    return _url("installer_url", own or f"{_EFA_SERVER}aws-efa-installer-{version}.tar.gz")


def _operating_system(settings: Settings) -> str:
    image = settings.ec2.known_images.get(settings.ec2.label)
    return image.os if image else settings.ec2.label


def _libfabric_steps(settings: Settings) -> list[ShellCall]:
    options, steps = settings.install, []
    is_ubuntu = _operating_system(settings).startswith("ubuntu")
    if is_ubuntu and options.target_branch in ("v1.8.x", "v1.9.x"):
        steps.append(ShellCall("ptrace", ["allow_ptrace"]))
    cuda = [f"--with-cuda={options.cuda_path}"] if settings.ec2.gdr else []
    if options.libfabric_path:
        steps.append(ShellCall("preinstalled", ["copy_libfabric"]))
        steps.append(ShellCall("preinstalled", ["fetch_matching_fabtests"]))
    else:
        tested = selected_provider(settings).parts
        flags = ["--enable-debug", "--enable-mrail", "--enable-tcp", "--enable-rxm"]
        flags += [f"--disable-{name}" for name in ("rxd", "verbs") if name not in tested]
        flags += [] if options.target_branch == "v1.8.x" else ["--enable-efa"]
        flags += [*cuda, "--enable-cuda-dlopen"] if cuda else []
        steps.append(ShellCall("libfabric", ["build_libfabric", *flags, *options.configure_flags]))
    return [*steps, ShellCall("fabtests", ["build_fabtests", "--enable-debug", *cuda])]


def _variables(settings: Settings) -> dict[str, str]:
    options = settings.install
    number, ref = _revision(options)
    variables = {
        "DIRECTORY": options.directory.removeprefix("~/"),
        "ATTEMPTS": str(options.attempts),
        "PAUSE": f"{options.pause:g}",
        "EFA_INSTALLER_URL": _installer_url(settings),
        "EFA_INSTALLER_SHA256": options.installer_sha256 or "",
        "EFA_KEY_URL": f"{_EFA_SERVER}aws-efa-installer.key",
        "EFA_KEY_FINGERPRINT": _EFA_KEY_FINGERPRINT,
        "REPOSITORY": options.repository,
        "LIBFABRIC_REF": ref,
        "PULL_REQUEST_ID": number,
        "LIBFABRIC_INSTALL_PATH": (options.libfabric_path or "").removeprefix("~/"),
        "FABTESTS_REF": options.fabtests_ref or "",
        "IMPI_URL": _url("impi_url", options.impi_url or _IMPI_URL),
        "IMPI_SHA256": options.impi_sha256 or ("" if options.impi_url else _IMPI_SHA256),
        "ETC_PATH": options.etc_path,
        "OMPI_PATH": options.ompi_path,
        "CUDA_PATH": options.cuda_path,
    }
    for name in _NCCL_STACK:
        recipe, stem = settings.recipes[name], name.upper().replace("-", "_")
        variables |= {f"{stem}_SOURCE": recipe.source or "", f"{stem}_REF": recipe.ref or "HEAD"}
    return variables


def _revision(options: Install) -> tuple[str, str]:
    """Return the pull request's number or "", and the repository's own name for the ref."""
    number, ref = options.pull_request_id or "", options.pull_request_ref
    if number == _NO_PULL_REQUEST or not (number or ref):
        return "", options.target_branch
    if not re.fullmatch(r"[0-9]*", number):
        raise UsageError(f"install.pull_request_id: {number!r} is not a number")
    if found := re.fullmatch(r"(?:origin/)?pr/([0-9]+)/(head|merge)", ref or f"pr/{number}/merge"):
        if number and found[1] != number:
            raise UsageError(f"install.pull_request_ref: {ref} is not of pull request {number}")
        return found[1], f"refs/pull/{found[1]}/{found[2]}"
    return number, (ref or "").removeprefix("origin/")


def _url(key: str, url: str) -> str:
    if not _URL.fullmatch(url):
        raise UsageError(f"install.{key} must be an http, https, ftp, s3 or file URL on one line")
    return url


def _quoted(value: str) -> str:
    """Always quote, because shellcheck takes a bare `test` for a command and `a-1` for a sum."""
    quoted = shlex.quote(value)
    return f"'{value}'" if quoted == value else quoted


def print_script(context: Context, script: InstallScript) -> None:
    """Print the script without its secrets, since standard output often ends up in a log."""
    secrets = context.supervisor.secrets
    script.register_secrets(secrets)
    context.console.answer(script.text(lambda value: secrets.mask(value) != value).rstrip("\n"))


def save_script(script: InstallScript, path: Path) -> None:
    """Write the script, secrets included, to a file that only its owner can read."""
    text = os.fsencode(script.text())
    try:
        with path.open("wb") as file:
            if path.is_file():
                path.chmod(0o700)
            file.write(text)
    except OSError as error:
        raise UsageError(f"--output: cannot write {explain(error)}") from None
