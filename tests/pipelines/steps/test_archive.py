import base64
import os
import re
import shlex
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fabci.model.results import Case, Outcome, Suite
from fabci.reports.directory import OutputDirectory
from tests.lab.changes import content_of, put
from tests.lab.projects import git

TOKEN = "s3cr3t/t0ken@1"
ENCODED = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()


@pytest.fixture
def archive(tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "--initial-branch", "master", "archive.git")
    return tmp_path / "archive.git"


def git_after(ws, script):
    """Variables that put a git on the PATH which runs `script` first."""
    path = ws.write("bin/git", f'#!/bin/sh\ngit={shutil.which("git")}\n{script}\n$git "$@"', 0o755)
    return {"PATH": f"{path.parent}:{os.environ['PATH']}"}


@pytest.fixture
def over_http(archive):
    """git's own HTTP server on loopback, for those who have the token."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Basic {ENCODED}":
                return self.send_error(403)
            path, _, query = self.path.partition("?")
            env = {"GIT_PROJECT_ROOT": str(archive.parent), "GIT_HTTP_EXPORT_ALL": "1"}
            env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"REMOTE_USER": "ci", "CONTENT_TYPE": self.headers["Content-Type"] or ""}
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            reply = subprocess.check_output([backend, "http-backend"], input=body, env=env)
            return self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

        do_POST = do_GET

        def log_message(self, *_):
            """It would mix with fabci's output."""

    backend = shutil.which("git")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/archive.git"
        server.shutdown()


def test_it_is_saved_once_and_needs_no_identity(step, report, archive):
    report.remember("release", {"is_release": True, "version": "2.2.0"})
    env = {"JOB_NAME": "weekly", "GIT_CONFIG_GLOBAL": os.devnull}
    step("save-summary", "--repository", archive, "--dry-run", env=env)
    assert git(archive, "for-each-ref") == ""
    for _ in range(2):
        (path,) = step("save-summary", "--repository", archive, env=env).lines
    assert re.fullmatch(r"summaries/summary_2.2.0_weekly_20261225T100000Z_\w{8}.log", path)
    assert git(archive, "log", "--format=%s") == "Add the summary of weekly"
    text = git(archive, "show", f"master:{path}")
    assert "Release 2.2.0" in text and text.endswith("FAILED: 1 passed, 1 failed")


def test_runs_of_the_same_second_keep_a_summary_each(step, ws, report, archive):
    other = Suite("unit", "here", 1798192800.5, [Case("good", Outcome.PASSED)])
    OutputDirectory(ws.path / "other").save(other)
    for out in ("fabci-out", "other"):
        step("save-summary", "--repository", archive, "--out", out)
    assert len(git(archive, "ls-tree", "-r", "--name-only", "master").split()) == 2


def test_a_password_that_breaks_its_url_is_not_printed(step, report):
    url = "https://ci:s3c/r3t@127.0.0.1:1/x"
    done = step("save-summary", "--repository", url, "--dry-run", code=2)
    assert "%2F" in done.stderr and "s3c" not in done.text


def test_a_concurrent_push_is_kept(step, ws, report, archive, upstream):
    git(upstream, "push", "--quiet", archive, "main:master")
    put(upstream, {"theirs": ""})
    rival = shlex.join(["-C", str(upstream), "push", "--quiet", str(archive), "main:master"])
    env = git_after(ws, f'case "$*" in *" push "*) $git {rival} 2>/dev/null;; esac')
    once = env | {"FABCI_SUMMARIES_ATTEMPTS": "1"}
    assert "came first" in step("save-summary", "--repository", archive, env=once, code=65).stderr
    put(upstream, {"more": ""})
    done = step("save-summary", "--repository", archive, env=env)
    assert done.stderr.count("trying again") == 1
    assert {"theirs", "more", *done.lines} < set(
        git(archive, "ls-tree", "-r", "--name-only", "master").split()
    )


def test_another_refusal_is_not_tried_again(step, ws, report, archive):
    ws.write(archive / "hooks/pre-receive", "#!/bin/sh\necho protected; exit 1", 0o755)
    done = step("save-summary", "--repository", archive, code=65)
    assert "protected" in done.stderr and "trying again" not in done.stderr


def test_the_token_is_in_no_argument_file_or_output(step, ws, report, archive, over_http, tmp_path):
    seen = shlex.quote(str(tmp_path / "seen"))
    env = git_after(ws, f'echo "$@" >> {seen}; cat .git/config >> {seen} 2>/dev/null')
    assert "403" in step("save-summary", "--repository", over_http, code=65).stderr
    done = step("save-summary", "--repository", over_http, env=env | {"PAT": TOKEN})
    assert git(archive, "show", f"master:{done.lines[0]}")
    assert f"url = {over_http}" in (tmp_path / "seen").read_text()
    for text in (done.text.encode(), *content_of(tmp_path).values()):
        assert b"s3cr3t" not in text and ENCODED.encode() not in text


def test_bad_usage(step, archive):
    assert "no repository" in step("save-summary", code=2).stderr
    assert "no results" in step("save-summary", "--repository", archive, code=2).stderr
    plain = ["--repository", "http://127.0.0.2/a", "--dry-run"]
    assert "use https" in step("save-summary", *plain, env={"PAT": TOKEN}, code=2).stderr
