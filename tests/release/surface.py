"""Describes the public interface of the fabci that is installed, as plain data."""

import re

import fabci.sessions
import fabci.tasks

_KINDS = {bool: "switch", list: "repeatable", str: "value"}


def tasks():
    """Each task's flags as Invoke parses them, as facts such as `--pattern: also -z`."""
    return {
        context.name: sorted(_flags(context)) for context in fabci.tasks.namespace.to_contexts()
    }


def _flags(context):
    positional = list(context.positional_args)
    for argument in context.args.values():
        long, *short = argument.names
        yield f"--{long}: {_KINDS[argument.kind]}"
        yield from (f"--{long}: also -{letter}" for letter in short)
        if argument in positional:
            yield f"--{long}: positional {positional.index(argument) + 1}"


def settings(reference):
    """Each key's type, default and variables, from the text of the settings reference."""
    found, table, columns, prefix = {}, "", [], None
    for line in reference.splitlines():
        if line.startswith("## "):
            table = "" if line == "## Top level" else line.removeprefix("## ").strip("`") + " "
            prefix = None
        if form := re.search(r"Variables: `(\w+)KEY`", line):
            prefix = form[1]
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        if cells[:1] == ["Key"]:
            columns = cells
        elif cells and cells[0].startswith("`"):
            row = dict(zip(columns, cells, strict=True))
            found[table + row["Key"].strip("`")] = sorted(_facts(row, prefix))
    return found


def _facts(row, prefix):
    yield "type: " + re.sub(r"`[^`]*`( or `[^`]*`)*", "choice", row["Type"])
    yield from (f"choice: {choice}" for choice in re.findall(r"`([^`]*)`", row["Type"]))
    yield "default: " + row.get("Default", "").strip("`")
    if prefix:
        yield f"variable: {prefix}{row['Key'].strip('`').upper()}"
    if older := re.search(r"\(`[^()]*\)$", row.get("Meaning", "")):
        yield from (f"variable: {name}" for name in re.findall(r"`(\w+)`", older[0]))


def exports():
    return {
        module.__name__: sorted(name for name in module.__all__ if hasattr(module, name))
        for module in (fabci.tasks, fabci.sessions)
    }
