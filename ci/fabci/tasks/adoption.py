"""`init`, `schema` and `make-check`: what another repository starts with."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabci.model.errors import UsageError
from fabci.runtime.definition import Flag, Trait
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DIAGNOSIS_FLAGS, DRY_RUN, OUT, TAP

if TYPE_CHECKING:
    from fabci.runtime.call import Call


@fabci_task(DRY_RUN, traits=Trait.IGNORES_SETTINGS_FILE)
def init(call: Call) -> None:
    """Write fabci.toml, tasks.py and noxfile.py for this checkout. Nothing is overwritten."""
    from fabci.scaffold import scaffold

    call.say(scaffold(Path.cwd(), call.context.settings.recipes, dry_run=call.context.dry_run))


@fabci_task(traits=Trait.IGNORES_SETTINGS_FILE)
def schema(call: Call) -> None:
    """Print the JSON Schema of fabci.toml."""
    from fabci.config.json_schema import schema_text
    from fabci.config.plugins import PluginError, load_plugins

    try:
        load_plugins()
    except PluginError:
        raise
    except UsageError:
        pass  # The schema is of most use while the settings are broken.
    call.print_answers([schema_text()])


@fabci_task(
    *BUILD_FLAGS,
    Flag("jobs", "Parallel make jobs. Default: the usable cores.", "build.jobs"),
    Flag(
        "timeout",
        "Time limit for the build, and again for the tests. Default: 2h.",
        "build.timeout",
    ),
    Flag("allow_empty", "Succeed even if Automake reports no test that passed.", kind=bool),
    *(*DIAGNOSIS_FLAGS, TAP, OUT, DRY_RUN),
    traits=Trait.ADDS_RESULTS,
)
def make_check(call: Call) -> None:
    """Build a project through the cache and run its `make check`, with a case for each test."""
    from fabci.suites.make_check import run_make_check

    run_make_check(call.context, allow_empty=bool(call.flags.get("allow_empty")))
