"""Real git repositories: a project, and a change to it."""

from tests.lab.projects import git

CONFIGURE_AC = "AC_INIT([libfabric], [{}], [list@example.invalid])\n"


def put(repository, files):
    """Commit these files. None removes one."""
    for name, text in files.items():
        path = repository / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text)
    git(repository, "add", "--all")
    git(repository, "commit", "--quiet", "--allow-empty", "--message", "change")


def project(path, files=None):
    path.mkdir(parents=True)
    git(path, "init", "--quiet", "--initial-branch", "main")
    first = {"configure.ac": CONFIGURE_AC.format("2.1.0"), "src/a.c": "int a;\n", "man/a.md": "a"}
    put(path, first | (files or {}))
    return path


def change_to(upstream, path, files, *clone_options):
    git(upstream, "clone", "--quiet", *clone_options, f"file://{upstream}", path)
    git(path, "checkout", "--quiet", "-b", "topic")
    put(path, files)
    return path


def content_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
