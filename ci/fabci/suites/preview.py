"""A test's commands, for `--dry-run`."""

from fabci.model.commands import SERVER, Test


def preview(test: Test) -> str:
    """Ports and addresses stay placeholders: they are reserved when the test runs."""
    first, *clients = (side.command.filled({SERVER: test.server_address}) for side in test.sides)
    lines = [f"# {test.name}", f"{first} &" if clients else str(first)]
    if clients:
        lines += [f"# wait for {test.ready}", *map(str, clients)]
    return "\n".join(lines)
