"""Rules for the source as a whole. The order of the packages is checked by import-linter."""

import collections
import graphlib
import re

import grimp

from tests.lab.workspace import ROOT


def test_no_modules_import_each_other_even_within_functions():
    graph = grimp.build_graph("fabci", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a circle
    assert order.index("fabci.model.results") < order.index("fabci.cli")


def test_no_two_public_classes_have_the_same_name():
    source = "\n".join(path.read_text() for path in (ROOT / "ci").rglob("*.py"))
    counts = collections.Counter(re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert [name for name, count in counts.items() if count > 1] == []
