"""--against a git ref and --libfabric with headers, on a libfabric that builds in a moment.

The library and its one test are real ELF files, so the loader and ldd treat them as the real ones.
"""

import shutil
from pathlib import Path

import pytest

from tests.lab.projects import commit, git
from tests.lab.workspace import require

pytestmark = pytest.mark.slow

CONFIGURE = """#!/bin/sh
for word; do case $word in --prefix=*) prefix=${word#*=} ;; esac; done
here=$(dirname "$0")
printf '#define HAVE_%s 1\\n' TCP UDP SHM SOCKETS RXM RXD > config.h
cat > Makefile <<END
all: ; $CC -shared -fPIC -Wl,-soname,libfabric.so.1 -o libfabric.so.1 $here/fabric.c
install:
\tmkdir -p $prefix/lib && cp libfabric.so.1 $prefix/lib && cp -r $here/include $prefix
\tln -sf libfabric.so.1 $prefix/lib/libfabric.so
END
"""
FABTESTS_CONFIGURE = """#!/bin/sh
for word; do
    case $word in --prefix=*) prefix=${word#*=} ;; --with-libfabric=*) ofi=${word#*=} ;; esac
done
here=$(dirname "$0")
[ "$ofi" != "$prefix" ] || rpath="-Wl,$TAGS,-rpath,$prefix/lib"
cat > Makefile <<END
all: ; $CC -I$ofi/include -o fi_rdm $here/rdm.c -L$ofi/lib -lfabric $rpath
install: ; mkdir -p $prefix/bin && cp fi_rdm $here/runfabtests.sh $prefix/bin
END
"""
RDM = """
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int argc, char **argv) {
    int is_server = !strcmp(argv[argc - 2], "-B"), fd = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in at = {AF_INET, htons(atoi(argv[argc - 2 + is_server])), {htonl(0x7f000001)}};
    printf("%d", fi_version());
    if (!is_server)
        return connect(fd, (void *)&at, sizeof(at));
    return bind(fd, (void *)&at, sizeof(at)) || listen(fd, 1) || accept(fd, 0, 0) < 0;
}
"""


def release(ws, number):
    ws.write("ofi/fabric.c", f"int fi_version(void) {{ return {number}; }}\n")


@pytest.fixture
def source(ws):
    require("gcc", "make", "git", "readelf")
    ws.write("ofi/configure", CONFIGURE, 0o755)
    ws.write("ofi/fabtests/configure", FABTESTS_CONFIGURE, 0o755)
    ws.write("ofi/fabtests/rdm.c", RDM)
    ws.write("ofi/fabtests/runfabtests.sh", 'functional_tests=("fi_rdm")\n')
    ws.write("ofi/include/rdma/fabric.h", "int fi_version(void);\n")
    ws.write("fabci.toml", "[recipes.libfabric]\ncreates = []\n[fabtests]\njobs = 1\n")
    ws.env["TAGS"] = "--enable-new-dtags"
    release(ws, 1)
    return ws.path / "ofi"


def versions(ws):
    """Return what the server and the client of each suite got from their library."""
    suites = (suite for name, suite in ws.suites().items() if name.startswith("fabtests"))
    return {s["name"]: [ws.log(one) for one in s["cases"][0]["outputs"]] for s in suites}


@pytest.mark.parametrize("has_rpath", [False, True])
def test_a_ref_is_built_and_an_rpath_makes_fabci_build_fabtests_without_one(ws, source, has_rpath):
    ws.env |= {"TAGS": "--disable-new-dtags"} if has_rpath else {}
    commit(source)
    git(source, "tag", "v1")
    release(ws, 2)
    ws.run("run-fabtests", "--source", source, "--against", "v1")
    assert versions(ws) == {
        "fabtests(gcc-reg-tcp-v1-as-client)": ["2", "1"],
        "fabtests(gcc-reg-tcp-v1-as-server)": ["1", "2"],
    }
    assert ("build(fabtests-gcc-reg v1)" in ws.suites()) == has_rpath


def test_a_sanitized_library_gets_sanitized_programs_whichever_version_is_older(ws, source):
    older = Path(ws.run("build", "--source", source, "--out", "older").stdout.strip())
    ws.write("ofi/fabric.c", 'char abi[] = "\\0FABRIC_1.9"; int fi_version(void) { return 2; }\n')
    ws.run("run-fabtests", "--source", source, "--mode", "asan", "--against", older)
    assert list(versions(ws).values()) == [["2", "1"], ["1", "2"]]


def test_fabtests_are_built_again_only_when_the_installed_library_changes(ws, source):
    library = ws.path / "vendor/lib/libfabric.so.1"
    library.parent.mkdir(parents=True)
    ws.write("vendor/include/rdma/fabric.h", "int fi_version(void);\n")
    prefixes = []
    for number in (7, 7, 8):
        release(ws, number)
        built = Path(ws.run("build", "--source", source, "--out", "vendor-out").stdout.strip())
        library.write_bytes((built / "lib/libfabric.so.1").read_bytes())
        assert (
            "warning"
            not in ws.run("run-fabtests", "--source", source, "--libfabric", "vendor").text
        )
        assert versions(ws) == {"fabtests(gcc-reg-tcp-with-vendor)": [str(number)] * 2}
        prefixes.append(ws.suites()["build(fabtests-gcc-reg)"]["properties"]["prefix"])
    assert prefixes[0] == prefixes[1] != prefixes[2]


def test_a_version_is_not_tested_against_itself(ws, source):
    commit(source)
    own = Path(ws.run("build", "--source", source).stdout.strip())
    shutil.copytree(own / "lib", ws.path / "copy/lib")
    for other in ("HEAD", own, "./copy"):
        said = ws.run("run-fabtests", "--source", source, "--against", other, code=2)
        assert "Give two versions" in said.text
    assert not versions(ws) and len(list(ws.cache.glob("builds/libfabric-*/prefix"))) == 1


def test_the_library_is_proved_even_in_the_prefix_of_the_programs(ws, source):
    ws.env["TAGS"] = "--disable-new-dtags"
    built = Path(ws.run("build", "--source", source).stdout.strip())
    shutil.copytree(built, ws.path / "moved")
    said = ws.run("run-fabtests", "--prefix", "moved", "--libfabric", "moved", code=1)
    assert f"loads {built}/lib/libfabric.so.1, and not" in said.text
