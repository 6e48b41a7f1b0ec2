"""The Nox sessions `pythons-X.Y`: fabci's tests under the oldest and newest supported Python."""

import shutil

import nox

SUPPORTED = nox.project.python_versions(nox.project.load_toml("pyproject.toml"))
ENDS = [SUPPORTED[0], SUPPORTED[-1]]
QUICK = """
    tests/model tests/config/test_matrix.py tests/logs tests/tasks tests/analysis/history
    tests/builds/test_cache.py tests/suites/test_shards.py
    tests/suites/test_fabtests_files.py tests/suites/middleware/test_testlist.py
    tests/execution/test_pairs.py tests/execution/test_supervision.py tests/pipelines/test_local.py
    tests/reports/test_junit.py tests/results tests/analysis/test_compare.py
    tests/test_adoption_init.py tests/test_adoption_install.py tests/config/test_schema.py
""".split()  # noqa: SIM905

nox.options.error_on_missing_interpreters = True
_ALL_HERE = all(shutil.which(f"python{version}") for version in ENDS)


@nox.session(
    python=ENDS,
    default=False,
    download_python="never",
    venv_backend="virtualenv" if _ALL_HERE else "micromamba|virtualenv",
)
def pythons(session):
    """Run a quick part of fabci's own tests, or those named after `--`."""
    session.env["PYTHONPATH"] = None
    session.install("--quiet", "-c", "constraints.txt", ".[test]")
    chosen = session.posargs or QUICK
    session.run("python", "-m", "pytest", "-m", "not slow", *chosen)
