import msgspec
import pytest

from fabci.config.matrix import cells
from fabci.config.settings import Settings
from fabci.model.errors import UsageError


def expand(**matrix):
    settings = msgspec.convert({"cache": "c", "state": "s", "out": "o", "matrix": matrix}, Settings)
    return {cell.id: cell for cell in cells(settings)}


def test_the_default_matrix():
    found = expand()
    assert len(found) == 18
    assert found["clang-dbg-shm"].tags == ["clang", "dbg", "shm"]


def test_exclusions_match_on_every_axis_they_name_and_inclusions_come_after():
    found = expand(
        modes=["reg", "dl"],
        providers=["tcp", "verbs;ofi_rxm"],
        exclude=[{"compiler": "clang", "mode": "dl"}, {"provider": "verbs-rxm"}],
        include=[
            {"compiler": "gcc", "provider": "verbs-rxm", "variant": "nocache", "tags": ["hw"]}
        ],
    )
    assert list(found) == [
        "gcc-reg-tcp",
        "gcc-dl-tcp",
        "clang-reg-tcp",
        "gcc-reg-verbs-rxm-nocache",
        "gcc-dl-verbs-rxm-nocache",
    ]
    assert {"verbs", "rxm", "nocache", "hw"} <= set(found["gcc-dl-verbs-rxm-nocache"].tags)


def test_two_cells_cannot_share_a_name():
    with pytest.raises(UsageError, match="both named"):
        expand(compilers=["/opt/a/gcc", "/opt/b/gcc"])
