"""Run one cell of the EC2 matrix in its own directory, so that cells can run in parallel."""

import socket
import time
from collections.abc import Callable

from fabci.config.matrix import Ec2Cell
from fabci.context.context import Context
from fabci.model.errors import EXIT_USAGE
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Suite, tally_all
from fabci.reports.directory import OutputDirectory
from fabci.results.merging import import_suites
from fabci.results.report_file import RESULTS
from fabci.results.store import load_report


def run_cell(context: Context, use: str, pipeline: Callable[[str], int]) -> int:
    """Run the cell's pipeline, merge its suites into the report, and return its exit code.

    `use` names the pipeline. `pipeline` runs it in the given output directory, and returns its exit
    code.
    """
    out, options = context.report.out, context.settings.ec2
    parts = [
        Ec2Cell(options.label, options.arch, context.settings.provider).id,
        *["gdr"] * options.gdr,
    ]
    wanted = f"ec2({'-'.join(parts + ['single'] * (use == 'aws-single-node'))})"
    if context.dry_run:
        return pipeline(str(out.logs_of(wanted)))
    with out.claim(wanted) as name:
        earlier = [s.name for s in out.read().suites if s.name.startswith(f"{name}/")]
        out.remove([name, *earlier])
        directory = out.logs_of(name)
        if context.settings.rerun and (directory / RESULTS).exists():
            OutputDirectory(directory).continue_in_this_build()
        code = pipeline(str(directory))
        ran = code != EXIT_USAGE and (directory / RESULTS).exists()
        suites = (
            import_suites(out, load_report(directory), directory, name, builds_too=True)
            if ran
            else []
        )
        if code and not tally_all(suites).bad:
            now = time.time()
            case = Case(WHOLE_SUITE, Outcome.ERROR, f"its pipeline ended with exit {code}", now)
            suites.append(Suite(name, socket.gethostname(), now, [case]))
        for suite in suites:
            suite.invocation = context.stored_invocation
        out.save(*suites)
        context.report.suites += suites
    return code
