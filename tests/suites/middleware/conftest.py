import shutil

import pytest

from tests.lab.middleware import stand_in_site
from tests.lab.workspace import from_conda_forge


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return stand_in_site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def open_mpi_5_home(tmp_path_factory):
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "ompi5", "openmpi=5")


@pytest.fixture(scope="session")
def mpich_5_home(tmp_path_factory):
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "mpich5", "mpich=5")


class Middleware:
    """Runs suites on the stand-ins. Their devices are taken to be there."""

    def __init__(self, ws, site):
        self.ws, self.site, self.home = ws, site, ws.path / "a home"
        self.home.mkdir()
        self.settings = "".join(
            f'[mpis.{name}]\nkind = "{kind}"\nhome = "{site / home}"\n'
            for name, kind, home in [
                ("ompi", "ompi", "ompi4"),
                ("ompi5", "ompi", "ompi5"),
                ("mpich", "mpich", "mpich"),
                ("sos", "sos", "mpich"),
                ("impi", "impi", "impi"),
            ]
        )
        self.settings += (
            "[suites.nccl]\ndevices = []\nneeds = []\n[suites.onecclgpu]\ndevices = []\n"
        )

    def install(self, *names):
        for name in names:
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.site / "program", self.home / name)

    def __call__(self, test, *flags, says="", env=None, toml="", code=0):
        self.ws.write("fabci.toml", self.settings + toml)
        places = ["--prefix", self.site / "ofi", "--home", self.home]
        env = {"SAYS": says, **(env or {})}
        return self.ws.run("run-middleware", "--test", test, *places, *flags, env=env, code=code)

    def commands(self, test, *flags, **options):
        """Those of a dry run, each from its program on."""
        text = self(test, *flags, "--dry-run", **options).stdout
        text = text.replace(str(self.home), "HOME").replace(f"{self.site}/", "")
        return [line for line in text.splitlines() if not line.startswith("#")]


@pytest.fixture
def middleware(ws, site):
    return Middleware(ws, site)
