import subprocess
import time
from dataclasses import dataclass


@dataclass
class Figure:
    what: str
    measured: str
    target: str = ""
    met: bool = True

    def __str__(self):
        verdict = f"  [{'met' if self.met else 'MISSED'}: {self.target}]" if self.target else ""
        return f"{self.what}: {self.measured}{verdict}"


def timed(argv, ws, cwd=None, env=None, check=True):
    """Wall seconds and standard output of a command."""
    start = time.perf_counter()
    done = subprocess.run(
        argv, cwd=cwd or ws.path, env={**ws.env, **(env or {})}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return seconds, done.stdout
