"""A small autotools library with a subdirectory, a test, a spec file and a debian directory."""

from tests.lab.hardware import write_all
from tests.lab.workspace import require

FILES = {
    "configure.ac": """\
AC_INIT([shape], [1.0])
AM_INIT_AUTOMAKE([foreign no-dependencies])
AC_PROG_CC
LT_INIT([disable-static])
AC_ARG_ENABLE([broken], [], [AC_DEFINE([BROKEN])])
AC_CONFIG_FILES([Makefile src/Makefile shape.spec])
AC_OUTPUT
""",
    "Makefile.am": "SUBDIRS = src\nEXTRA_DIST = shape.spec debian\n",
    "src/Makefile.am": """\
lib_LTLIBRARIES = libshape.la
libshape_la_SOURCES = shape.c
noinst_HEADERS = private.h
include_HEADERS = shape.h
check_PROGRAMS = area
area_LDADD = libshape.la
TESTS = area
""",
    "src/shape.h": """\
struct point { int x; int y; };
struct canvas;
int area(struct point *corner);
int width(struct canvas *canvas);
int scale(int factor);
int rotate(void);
""",
    "src/private.h": "struct canvas { int width; };\n",
    "src/shape.c": """\
#include "shape.h"
#include "private.h"
int area(struct point *corner) { return corner->x * corner->y; }
int width(struct canvas *canvas) { return canvas->width; }
int scale(int factor) { return 2 * factor; }
int rotate(void) { return 0; }
""",
    "src/area.c": """\
#include "shape.h"
int main(void) {
#ifdef BROKEN
    return 1;
#endif
    return area(&(struct point){2, 3}) != 6;
}
""",
    "shape.spec.in": """\
Name: shape
Version: @VERSION@
Release: 1
Summary: Shapes
License: MIT
Source: https://example.invalid/shape-%{version}.tar.gz
BuildRequires: a-package-of-another-distribution
%description
Shapes.
%prep
%setup -q
%build
%configure %{?options}
make %{?_smp_mflags}
%install
%make_install
rm -f %{buildroot}%{_libdir}/*.la
%files
%{_libdir}/libshape.so*
%{_includedir}/shape.h
""",
    "debian/control": """\
Source: shape
Maintainer: Nobody <nobody@example.invalid>
Build-Depends: debhelper-compat (= 13)

Package: shape
Architecture: any
Depends: libc6
Description: Shapes
""",
    "debian/changelog": """\
shape (1.0) unstable; urgency=low

  * The first release.

 -- Nobody <nobody@example.invalid>  Mon, 01 Jan 2024 00:00:00 +0000
""",
    "debian/shape.install": "usr/lib/*/libshape.*\nusr/include/shape.h\n",
    "debian/rules": """\
#!/usr/bin/make -f
%:
\tdh $@ --without autoreconf
override_dh_auto_install:
\tdh_auto_install --destdir=debian/tmp
override_dh_auto_test override_dh_strip override_dh_dwz override_dh_shlibdeps:
""",
}


def packaged_library(ws):
    """Write the project to `shape/`, make it the settings' project, and return its directory."""
    require("autoreconf", "automake", "libtoolize")
    write_all(ws.path / "shape", FILES, 0o644)
    (ws.path / "shape/debian/rules").chmod(0o755)
    ws.write("fabci.toml", 'project = "shape"\n[recipes.shape]\nsource = "shape"\n')
    return ws.path / "shape"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
