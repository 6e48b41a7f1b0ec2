"""The `fabci` program: `inv` with fabci's tasks built in."""

import gc
import os
import signal
import sys
from pathlib import Path

from invoke.collection import Collection
from invoke.exceptions import Exit, ParseError
from invoke.parser.argument import Argument
from invoke.parser.context import ParserContext
from invoke.program import Program

from fabci.model.errors import EXIT_INFRASTRUCTURE, EXIT_USAGE, explain
from fabci.tasks import namespace
from fabci.tasks.core_flags import TIME_LIMITS
from fabci.tasks.parsing import explain_refusal
from fabci.tasks.plugins import load_plugins_for

_NO_EFFECT = "Has no effect on fabci's tasks."
_CORE_HELP = {
    **dict.fromkeys(("echo", "hide", "prompt-for-sudo-password", "pty", "warn-only"), _NO_EFFECT),
    "command-timeout": f"Is refused. {TIME_LIMITS}.",
    "config": "Invoke's own configuration file. Give fabci's settings after the task's name.",
    "dry": "Give each task --dry-run. A task that has none is refused.",
}
_EVERYDAY_TASKS = {
    "Set up": {
        "init": "Add fabci's files to a checkout",
        "doctor": "Show what this machine can run",
    },
    "Build and test": {
        "build": "Build a project through the cache",
        "run-fabtests": "Build libfabric and run fabtests",
        "ucx.run-tests": "Build UCX and run its tests",
        "run-tests": "Build your own project and run its tests",
        "run-gtest": "Run a googletest program",
        "run-client-server-app": "Run a server and its client as one test",
        "run-pipeline": "Run the jobs in fabci.toml, here or on a cluster",
    },
    "Afterwards": {
        "summarize": "Print the report's failures and totals",
        "rerun-failed": "Run only what has failed again",
        "compare": "Show what has changed since the main branch",
        "cleanup": "Remove what killed runs have left",
    },
}
_MORE_HELP = "\nMore: fabci TASK --help, fabci --list (all tasks), fabci --help-all"
_INVOKE_CONFIG_SUFFIXES = (".json", ".py", ".yaml", ".yml")


class _Tasks(Collection):
    def to_contexts(self, ignore_unknown_help: bool | None = None) -> list[ParserContext]:
        """Give the parser only the tasks on the command line, as it copies each that it gets."""
        named = {word.replace("_", "-").removeprefix("--help=") for word in sys.argv}
        return [
            ParserContext(name, aliases, self[name].get_arguments(ignore_unknown_help))
            for name, aliases in self.task_names.items()
            if named.intersection([name, *aliases])
        ]


class _Program(Program):
    def print_version(self) -> None:
        from importlib.metadata import version  # slow to import

        print(f"fabci {version('fabci')}")

    def print_help(self) -> None:
        """Invoke's own help lists every task, and is what `--help-all` prints."""
        if self.args["help-all"].value:
            super().print_help()
            return
        print(
            "fabci builds and tests HPC network middleware.\n\nUsage: fabci TASK [FLAGS] [TASK ...]"
        )
        for heading, tasks in _EVERYDAY_TASKS.items():
            print(f"\n{heading}")
            print(*(f"  {name:<23}{purpose}" for name, purpose in tasks.items()), sep="\n")
        print(_MORE_HELP)

    def parse_cleanup(self) -> None:
        if self.args["help-all"].value:
            self.print_help()
            raise Exit
        super().parse_cleanup()

    def core_args(self) -> list[Argument]:
        arguments = super().core_args()
        for argument in arguments:
            argument.help = _CORE_HELP.get(argument.names[0], argument.help)
        more = Argument("help-all", kind=bool, help="Show every task, and these options.")
        return [*arguments, more]

    def update_config(self, merge: bool = True) -> None:
        if self.args["command-timeout"].value:
            raise _refusal(f"--command-timeout would limit nothing. {TIME_LIMITS}")
        if (config := self.args.config.value) and not config.endswith(_INVOKE_CONFIG_SUFFIXES):
            problem = "would be read by Invoke. Put --config after the task's name"
            raise _refusal(f"{config} {problem}")
        super().update_config(merge)

    def parse_core_args(self) -> None:
        super().parse_core_args()
        # Invoke's own scripts fail on a program's path, an open quote and the middle of a line.
        if self.args["print-completion-script"].value in ("bash", "zsh"):
            print(Path(__file__).with_name("completion.sh").read_text(), end="")
            raise Exit

    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:
            raise _refusal(explain_refusal(error, sys.argv, namespace.task_names)) from None
        if self.core.remainder and not self.args.complete.value:
            raise _refusal('the words after "--" would be ignored. Give them to a flag of the task')


def _refusal(reason: str) -> Exit:
    """In a CI build, a command line that cannot be parsed is an error in the report too."""
    from fabci.runtime.refusals import record_unparsed_command

    record_unparsed_command(reason)
    return Exit(f"fabci: {reason}", EXIT_USAGE)


def _run(program: Program) -> None:
    """Run Invoke, and handle errors in writing its help or list. Tasks handle their own."""
    try:
        try:
            program.run(sys.argv)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's flush at exit fails again
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)  # quietly, as any program that `head` cuts off
        print(f"fabci: {explain(error)}", file=sys.stderr)
        sys.exit(EXIT_INFRASTRUCTURE)


def main() -> None:
    load_plugins_for(sys.argv)
    tasks = _Tasks()
    tasks.tasks, tasks.collections = namespace.tasks, namespace.collections
    program = _Program(namespace=tasks, name="fabci", binary="fabci", binary_names=["fabci"])
    try:
        _run(program)
    finally:
        gc.freeze()  # spares the exit a search for garbage
