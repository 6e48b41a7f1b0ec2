"""Takes the suites of another fabci's report into this one."""

from pathlib import Path

from msgspec.structs import replace

from fabci.model.results import BUILD, Case, Suite
from fabci.reports.directory import RESULTS, OutputDirectory
from fabci.reports.store import load_report


def adopt(out: OutputDirectory, directory: Path, label: str) -> list[Suite]:
    """The suites of a report below `out`, ready to be saved there.

    Tests are named after `label`. A build is the same one whoever reports it.
    """
    if not (directory / RESULTS).exists():
        return []
    below = directory.absolute().relative_to(out.path.absolute())

    def moved(case: Case) -> Case:
        outputs = [replace(one, log=one.log and str(below / one.log)) for one in case.outputs]
        return replace(case, outputs=outputs)

    return [
        replace(
            suite,
            name=suite.name if suite.kind == BUILD else f"{label}/{suite.name}",
            cases=out.spool.take(map(moved, suite.cases)),
        )
        for suite in load_report(directory / RESULTS).suites
    ]
