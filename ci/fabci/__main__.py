"""The `fabci` console script, and `python -m fabci`."""

import gc
import signal


def main() -> None:
    # Python would print a traceback during the imports, and Invoke exit 1 between tasks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A report can have 100,000 cases, which the garbage collector would search again and again.
    gc.set_threshold(50_000)
    from fabci import cli

    cli.main()


if __name__ == "__main__":
    main()
