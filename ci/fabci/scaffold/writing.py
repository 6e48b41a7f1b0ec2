"""Creates the files that a checkout lacks, and says what those that it has need."""

import os
import re
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path

from fabci.scaffold.checkout import find_checkout
from fabci.scaffold.texts import File, files_for


def scaffold(here: Path, recipes: Collection[str], *, dry_run: bool) -> Iterator[str]:
    """Yields what it has done, as it goes."""
    checkout = find_checkout(here, recipes)
    yield f"{checkout.root} is a checkout of {checkout.project}"
    for file in files_for(checkout):
        path = _in_the_way(checkout.root / file.name)
        shown = os.path.relpath(path, here)
        if os.path.lexists(path) or not (dry_run or _create(path, file.text)):
            yield _kept(path, shown, file)
        elif not dry_run:
            yield f"wrote {shown}"
        else:
            yield f"would write {shown}" + (_block(file.text) if file.addition else "")
    if not dry_run:
        yield "Next: `inv build`, `nox -l` and `nox`."


def _in_the_way(path: Path) -> Path:
    """A new tasks.py would hide a package of tasks from Invoke."""
    package = path.with_name("tasks") / "__init__.py"
    hides = path.name == "tasks.py" and not os.path.lexists(path) and os.path.lexists(package)
    return package if hides else path


def _create(path: Path, text: str) -> bool:
    """False if the name has been taken meanwhile."""
    try:
        file = path.open("x", encoding="utf-8")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(text)
    except OSError as error:
        path.unlink()  # or the next init would keep the part
        raise OSError(error.errno, error.strerror, str(path)) from None
    return True


def _kept(path: Path, shown: str, file: File) -> str:
    if not path.is_file():
        what = "a link to nothing" if not path.exists() else "not a file"
        return f"kept {shown}, which is {what}. Remove it and run init again"
    if re.search(file.sign, path.read_text("utf-8", "replace")):
        return f"kept {shown}"
    if not file.addition:
        return f"kept {shown}, which is not this fabci's. To renew it: fabci schema > {shown}"
    return f"kept {shown}. {file.how}{_block(file.addition)}"


def _block(text: str) -> str:
    return ":\n\n" + textwrap.indent(text, "    ")
