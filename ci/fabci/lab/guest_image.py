"""Builds the image that a lab's RDMA guests boot, from the packages of this machine's distribution.

The guests then have the same C library and libibverbs as this machine, so what is built here runs
there. Packages are only unpacked: nothing is installed, and none of their scripts runs.
"""

import contextlib
import lzma
import os
import re
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.cache import IMAGES, Cache
from fabci.context.context import Context
from fabci.execution.files import remove_tree, sha256_of, short_digest
from fabci.execution.machine.toolchain import describe_platform
from fabci.execution.short_commands import check_output
from fabci.lab.layout import GuestSpec, program
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError

_PACKAGES = """
    base-files bash busybox-static coreutils dash findutils grep gzip iproute2 libc-bin mawk netbase
    openssh-client openssh-server procps sed tar util-linux
    ibverbs-providers ibverbs-utils perftest rdmacm-utils
    libatomic1 libgomp1 libnuma1 librdmacm1 libstdc++6
""".split()  # noqa: SIM905
_MODULES = """
    virtio_pci virtio_blk virtio_net crc32c_generic ext4 crc32_generic rdma_rxe ib_uverbs rdma_ucm
""".split()  # noqa: SIM905
_OPTIONAL_MODULES = ("sch_netem", "sch_prio", "sch_tbf", "cls_u32")
"""With these, `tc` can slow a link down."""
_PVH_NOTE = struct.pack("<I", 18) + b"Xen\0"
"""Marks a kernel that QEMU can start without its decompressor."""
_DISK_SIZE = "8G"
"""The file is sparse. Its free space holds the builds that fabci copies to a guest."""
_KERNEL_PARTS = re.compile(r"^ *Depends: (linux-(?:image|binary|modules)-\S+)$", re.MULTILINE)
_INIT = Path(__file__).with_name("guest_init.sh")
_APT_CONFIG = """
    // The machine's hooks would change the machine's files.
    #clear APT::Update::Pre-Invoke;
    #clear APT::Update::Post-Invoke;
    #clear APT::Update::Post-Invoke-Success;
    Dir::State "{0}"; Dir::State::lists "{0}/lists"; Dir::State::status "/dev/null";
    Dir::Cache "{0}"; Dir::Cache::archives "{0}/packages"; Dir::Log "{0}";
    Dir::Cache::pkgcache "{0}/packages.bin";
    APT::Install-Recommends "false"; APT::Sandbox::User "root"; Debug::NoLocking "true";
    APT::Get::AllowUnauthenticated "false"; Acquire::Languages "none";
""".replace("\n    ", "\n")
_UNPACK = """
    for package; do
        dpkg-deb --fsys-tarfile "$package" > ../package.tar
        tar -xf ../package.tar --keep-directory-symlink --no-same-owner \
            --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale
    done
"""


@dataclass(frozen=True)
class GuestImage:
    """The files of an image in the cache."""

    path: Path

    @property
    def kernel(self) -> Path:
        return self.path / "kernel"

    @property
    def initramfs(self) -> Path:
        return self.path / "initramfs"

    @property
    def disk(self) -> Path:
        return self.path / "disk"

    @property
    def checksums(self) -> Path:
        """Lists the packages that went into the image. It is written last."""
        return self.path / "SHA256SUMS"

    def is_complete(self) -> bool:
        return all(map(Path.is_file, (self.kernel, self.initramfs, self.disk, self.checksums)))


def package_name(text: str) -> str:
    """Check a value of `--package`."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+]", text):
        raise ValueError(f'"{text}" is not the name of a package')
    return text


def kernel_choice(text: str) -> str:
    """Check a value of `--kernel`. Return the name of a package, or the absolute path of a file."""
    if Path(text).is_file():
        return str(Path(text).resolve())
    if "/" in text or text.endswith(".deb"):
        raise ValueError(f"there is no file {text}")
    return package_name(text)


def provide_image(context: Context, spec: GuestSpec) -> GuestImage:
    """Return the image for these guests from the cache, building it first if it is not there."""
    platform = describe_platform()
    kernel = spec.kernel or ("linux-image-generic" if "ubuntu" in platform else "linux-image-amd64")
    inputs = [platform, _PACKAGES, spec.packages, _MODULES, _OPTIONAL_MODULES, _DISK_SIZE]
    inputs += [_INIT.read_text(), kernel]
    if kernel.startswith("/"):
        inputs.append(sha256_of(Path(kernel)))
        # Someone who works on a driver installs new modules beside the same kernel.
        modules = sorted(_modules_of(Path(kernel)).rglob("*.ko*"))
        inputs += [f"{path} {path.stat().st_mtime_ns}" for path in modules]
    cache = Cache(Path(context.settings.cache))
    image = GuestImage(cache.root.absolute() / IMAGES / f"guest-{short_digest(str(inputs), 16)}")
    with cache.lock_for_writing(context, image.path, "the guests' image"):
        if not image.is_complete():
            context.console.note("building the guests' image, which is kept in the cache")
            remove_tree(image.path)
            image.path.mkdir()
            try:
                with context.supervisor.scratch() as scratch:
                    _ImageBuilder(context, scratch, image).build(kernel, spec.packages)
            except BaseException:
                remove_tree(image.path)
                raise
    return image


def _modules_of(kernel: Path) -> Path:
    """Return the directory in which the modules of an unpacked kernel belong."""
    if kernel.name == "vmlinuz":
        return kernel.parent
    return kernel.parent.parent / "lib/modules" / kernel.name.removeprefix("vmlinuz-")


@dataclass(frozen=True)
class _ImageBuilder:
    """Builds one image, with all intermediate files in `work`."""

    context: Context
    work: Path
    image: GuestImage

    def build(self, kernel: str, extra_packages: Sequence[str]) -> None:
        for name in ("apt-get", "dpkg-deb", "mke2fs"):
            program(name)
        for name in ("lists/partial", "packages/partial", "kernel-packages"):
            (self.work / name).mkdir(parents=True)
        (self.work / "apt.conf").write_text(_APT_CONFIG.format(self.work))
        # One broken third-party source fails the update, so only the downloads are checked.
        update = Command(self._apt("apt-get", "update"))
        self.context.supervisor.run(update, self.work / "update.log", self._timeout)
        modules = self._take_kernel(kernel)
        root = self._unpack_system([*_PACKAGES, *extra_packages])
        self._write_initramfs(root / "usr/bin/busybox", modules)
        options = ["-t", "ext4", "-O", "^has_journal,^metadata_csum", "-E", "root_owner=0:0"]
        mke2fs = [program("mke2fs"), "-q", *options, "-d", str(root)]
        self._run("make the guests' disk", [*mke2fs, self.image.disk, _DISK_SIZE])
        packages = sorted(self.work.glob("*packages/*.deb"))
        self.image.checksums.write_text("".join(f"{sha256_of(p)}  {p.name}\n" for p in packages))

    def _take_kernel(self, kernel: str) -> Path:
        """Copy the kernel into the image, and return the directory of its modules."""
        if kernel.startswith("/") and not kernel.endswith(".deb"):
            file = Path(kernel)
        else:
            root = self._empty_root("kernel")
            self._unpack([Path(kernel)] if kernel.startswith("/") else self._download(kernel), root)
            files = [*root.glob("boot/vmlinuz-*"), *root.glob("lib/modules/*/vmlinuz")]
            if not files:
                raise UsageError(f"--kernel: {kernel} holds no kernel")
            file = files[0]
        modules = _modules_of(file)
        if not (modules / "modules.builtin").is_file():
            raise UsageError(
                f"--kernel: the modules of {kernel} are not in {modules}. "
                "Name a file DIR/boot/vmlinuz-VERSION that has them in DIR/lib/modules/VERSION"
            )
        self.image.kernel.write_bytes(_quickest_to_boot(file.read_bytes()))
        return modules

    def _download(self, kernel: str) -> list[Path]:
        """Download a kernel and its modules, but not the firmware and tools that it depends on."""
        names = [kernel]
        for name in names:  # the list grows
            listed = check_output(*self._apt("apt-cache", "depends", "--important", name)) or ""
            names += [part for part in _KERNEL_PARTS.findall(listed) if part not in names]
        place = self.work / "kernel-packages"
        self._run(f"download the kernel {kernel}", self._apt("apt-get", "download", *names), place)
        return sorted(place.glob("*.deb"))

    def _unpack_system(self, packages: Sequence[str]) -> Path:
        """Download packages with all that they depend on. apt checks each against a signed list."""
        download = self._apt("apt-get", "install", "--download-only", "--yes", *packages)
        self._run("download the guests' packages", download)
        root = self._empty_root("root")
        self._unpack(sorted(self.work.glob("packages/*.deb")), root)
        _link_alternatives(root)
        for name in (check_output(root / "usr/bin/busybox", "--list") or "").split():
            if not any(os.path.lexists(root / place / name) for place in ("bin", "sbin")):
                (root / "bin" / name).symlink_to("busybox")
        return root

    def _empty_root(self, name: str) -> Path:
        root = self.work / name
        for top in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / top).mkdir(parents=True)
            (root / top).symlink_to(f"usr/{top}")
        return root

    def _unpack(self, packages: Sequence[Path], root: Path) -> None:
        self._run("unpack the guests' packages", ["sh", "-ec", _UNPACK, "sh", *packages], root)

    def _write_initramfs(self, busybox: Path, modules: Path) -> None:
        tree = self.work / "initramfs"
        (tree / "modules").mkdir(parents=True)
        shutil.copy(busybox, tree / "busybox")
        (tree / "init").write_text(f"#!/busybox sh\n{_INIT.read_text()}")
        (tree / "init").chmod(0o755)
        for number, (name, content) in enumerate(self._read_modules(modules).items()):
            (tree / "modules" / f"{number:02}-{name}.ko").write_bytes(content)
        pack = './busybox find . | ./busybox cpio -o -H newc -R 0:0 > "$1"'
        self._run("pack the initramfs", ["sh", "-c", pack, "sh", self.image.initramfs], tree)

    def _read_modules(self, directory: Path) -> dict[str, bytes]:
        """Return the modules that the guests load, each after those that it depends on."""

        def name_of(path: str | Path) -> str:
            return Path(path).name.partition(".")[0].replace("-", "_")

        built_in = set(map(name_of, (directory / "modules.builtin").read_text().split()))
        files = {name_of(path): path for path in directory.rglob("*.ko*")}
        ordered: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in ordered or name not in files:
                return
            content = self._decompressed(files[name])
            needs = re.search(rb"\0depends=([\w,-]*)\0", content)
            for other in needs[1].decode().split(",") if needs else ():
                add(name_of(other))
            ordered[name] = content

        # Newer kernels have the checksums as library functions, and no longer as modules.
        required = {name for name in _MODULES if not name.startswith("crc")}
        if missing := sorted(required - built_in - files.keys()):
            raise InfrastructureError(
                f"the kernel {directory.name} has no module {' and no '.join(missing)}. "
                "Name another with --kernel"
            )
        for name in (*_MODULES, *_OPTIONAL_MODULES):
            add(name)
        return ordered

    def _decompressed(self, module: Path) -> bytes:
        if module.suffix == ".zst":
            plain = self.work / module.stem
            self._run(f"unpack {module.name}", [program("zstd"), "-d", module, "-o", plain])
            return plain.read_bytes()
        content = module.read_bytes()
        return lzma.decompress(content) if module.suffix == ".xz" else content

    def _apt(self, tool: str, *arguments: str) -> list[str]:
        return [tool, "-q", "-c", str(self.work / "apt.conf"), *arguments]

    def _run(self, purpose: str, argv: Sequence[str | Path], cwd: Path | None = None) -> None:
        command = Command(list(map(str, argv)), cwd=cwd)
        self.context.supervisor.check_call(command, purpose, self._timeout)

    @property
    def _timeout(self) -> float:
        return self.context.settings.build.timeout


def _link_alternatives(root: Path) -> None:
    """Make the links, such as `awk` and `mpirun`, that packages' scripts made on this machine."""
    for link in (*Path("/usr/bin").iterdir(), *Path("/usr/lib").glob("*-linux-*/*")):
        if link.is_symlink() and link.readlink().parent == Path("/etc/alternatives"):
            there, target = root / link.relative_to("/"), link.resolve()
            if (root / target.relative_to("/")).is_file() and not os.path.lexists(there):
                there.symlink_to(target)


def _quickest_to_boot(kernel: bytes) -> bytes:
    """Return a kernel uncompressed if QEMU can boot that, which halves an emulated boot."""
    with contextlib.suppress(struct.error, lzma.LZMAError):
        # The offsets are those of the x86 boot protocol's header.
        (setup_sectors,), (payload,) = (
            struct.unpack_from("B", kernel, 0x1F1),
            struct.unpack_from("<I", kernel, 0x248),
        )
        plain = lzma.LZMADecompressor().decompress(kernel[(setup_sectors + 1) * 512 + payload :])
        if _PVH_NOTE in plain:
            return plain
    return kernel
