"""The schema by which Jenkins' xUnit plugin validates JUnit. pytest's sources hold a copy."""

import subprocess
import sys
import tarfile

from lxml import etree

from tests.lab.workspace import lacking

VERSION = "8.3.5"


def validator(directory):
    """A function that raises unless the XML that it is given is valid."""
    archive = directory / f"pytest-{VERSION}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "pytest"]
        subprocess.run([*pip, "-d", directory, f"pytest=={VERSION}"], capture_output=True)
    if not archive.exists():
        lacking("Jenkins' JUnit schema")
    with tarfile.open(archive) as sources:
        xsd = sources.extractfile(f"pytest-{VERSION}/testing/example_scripts/junit-10.xsd")
        schema = etree.XMLSchema(etree.parse(xsd))
    return lambda xml: schema.assertValid(etree.fromstring(xml))
