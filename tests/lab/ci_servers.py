"""Plays the CI recipes: their shell steps run for real, and the server's part is imitated.

Every job starts from a fresh checkout, and gets only what its recipe downloads or restores.
"""

import fnmatch
import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.lab.workspace import BIN, ROOT

RECIPES = ROOT / "examples/ci"


def recipe(name):
    return yaml.safe_load((RECIPES / name).read_text())


def adopt(ws):
    shutil.copytree(RECIPES, ws.path / ".ci")
    (ws.tmp / "home").mkdir()
    ws.env |= {"PATH": f"{BIN}:{ws.env['PATH']}", "HOME": str(ws.tmp / "home")}
    del ws.env["FABCI_CACHE"], ws.env["FABCI_STATE"]


class Server:
    def __init__(self, ws):
        self.ws, self.number, self.caches = ws, 0, {}

    def build(self, selection="", **env):
        """The state of each cell's job: passed, unstable or failed."""
        self.number += 1
        self.artifacts, self.junit, self.logs = {}, {}, {}
        self.env = {self.BUILD: str(self.number), "CELLS": selection, **env}
        return self.play()

    def begin(self, job):
        shutil.rmtree(self.ws.path / "fabci-ci", ignore_errors=True)
        self.job, self.logs[job] = job, ""

    def shell(self, script, *flags, **env):
        done = subprocess.run(
            ["bash", *flags, "-c", script],
            cwd=self.ws.path,
            env={**self.ws.env, **self.env, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        self.logs[self.job] += done.stdout + done.stderr
        return done.returncode

    def pack(self, path):
        stored = self.ws.tmp / "server" / f"{self.number}-{self.job}-{path.replace('/', '-')}"
        shutil.copytree(self.ws.path / path, stored, symlinks=True, dirs_exist_ok=True)
        return stored

    def unpack(self, stored, path):
        shutil.copytree(stored, self.ws.path / path, symlinks=True, dirs_exist_ok=True)

    def save(self, key, path):
        """As on GitHub and Azure, where a key is written only once."""
        if (self.ws.path / path).exists():
            self.caches.setdefault(key, self.pack(path))

    def restore(self, path, *prefixes):
        for prefix in prefixes:
            if keys := [key for key in self.caches if key.startswith(prefix)]:
                return self.unpack(self.caches[keys[-1]], path)
        return None

    def publish_junit(self, pattern):
        self.junit[self.job] = "".join(path.read_text() for path in self.ws.path.glob(pattern))


class GitHub(Server):
    BUILD = "GITHUB_RUN_ID"

    def play(self):
        jobs, output = recipe("github.yml")["jobs"], self.ws.tmp / "output"
        output.write_text("")
        self.env |= {"GITHUB_OUTPUT": str(output), "GITHUB_WORKSPACE": str(self.ws.path)}
        self.env |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(self.ws.tmp / "summary")}
        assert self.steps("plan", jobs["plan"]) == "passed", self.logs
        cells = json.loads(output.read_text().removeprefix("cells="))
        states = {cell: self.steps(cell, jobs["cell"]) for cell in cells}
        assert self.steps("keep", jobs["keep"]) == "passed", self.logs
        return states

    def steps(self, name, job, /, **entry):
        """`entry` is the job's row of a matrix."""
        self.begin(name)
        known = {"matrix.cell": name, "github.run_id": self.number, "github.run_attempt": 1}
        known |= {f"matrix.{key}": value for key, value in entry.items()}
        text = re.sub(r"\$\{\{ (.*?) }}", lambda m: str(known.get(m[1], m[1])), json.dumps(job))
        job, failed = json.loads(text), False
        for step in job["steps"]:
            if failed and step.get("if") not in ("always()", "!cancelled()"):
                continue
            if "run" in step:
                failed |= bool(self.shell(step["run"], "-eo", "pipefail", **job.get("env", {})))
            else:
                self.action(step["uses"].partition("@")[0], step["with"])
        warned = "::warning title=Unstable::" in self.logs[name]
        return "failed" if failed else "unstable" if warned else "passed"

    def action(self, name, given):
        if name == "actions/cache/restore":
            self.restore(given["path"], given["key"], given["restore-keys"])
        elif name == "actions/cache/save":
            self.save(given["key"], given["path"])
        elif name == "actions/upload-artifact":
            self.artifacts[given["name"]] = self.pack(given["path"])
            self.publish_junit(f"{given['path']}/*/junit*.xml")
        elif name == "actions/download-artifact":
            for artifact in fnmatch.filter(self.artifacts, given.get("name") or given["pattern"]):
                self.unpack(self.artifacts[artifact], given["path"])
        else:
            assert name == "actions/checkout"


class Nightly(GitHub):
    """Plays upstream.yml for the rows with these names. The test supplies `upstream/`."""

    def __init__(self, ws, *names):
        super().__init__(ws)
        self.names = names

    def play(self):
        job = recipe("upstream.yml")["jobs"]["upstream"]
        self.env |= {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(self.ws.path)}
        rows = [row for row in job["strategy"]["matrix"]["include"] if row["name"] in self.names]
        return {row["name"]: self.steps(row["name"], job, **row) for row in rows}


class Azure(Server):
    BUILD = "BUILD_BUILDID"

    def play(self):
        jobs = {job["job"]: job for job in recipe("azure.yml")["jobs"]}
        self.env["TF_BUILD"] = "True"
        assert self.steps("plan", jobs["plan"]) == "passed", self.logs
        step, variable = re.search(r"'(\w+)\.(\w+)'", jobs["cell"]["strategy"]["matrix"]).groups()
        assert step in [one.get("name") for one in jobs["plan"]["steps"]]
        legs = json.loads(re.search(rf"={variable};isOutput=true](.*)", self.logs["plan"])[1])
        states = {leg: self.steps(leg, jobs["cell"], **env) for leg, env in legs.items()}
        assert self.steps("keep", jobs["keep"]) == "passed", self.logs
        return states

    def steps(self, name, job, **env):
        self.begin(name)
        known = {"Build.BuildId": self.number, "System.JobAttempt": 1, **env}
        known["Build.SourcesDirectory"] = "."
        text = re.sub(r"\$\(([\w.]+)\)", lambda m: str(known[m[1]]), json.dumps(job["steps"]))
        failed, caches = False, []
        for step in json.loads(text):
            kind, given = next(iter(step)), step.get("inputs")  # Azure, too, goes by the first key
            if failed and step.get("condition") != "always()":
                continue
            if kind == "bash":
                failed |= bool(self.shell(step["bash"], **env))
            elif kind == "publish":
                self.artifacts[step["artifact"]] = self.pack(step["publish"])
            elif step[kind] == "Cache@2":
                self.restore(given["path"], given["key"], given.get("restoreKeys", given["key"]))
                caches.append(given)
            elif step[kind] == "PublishTestResults@2":
                self.publish_junit(given["testResultsFiles"])
            else:
                assert step[kind] == "DownloadPipelineArtifact@2"
                self.download(given)
        if failed or "task.complete result=SucceededWithIssues" in self.logs[name]:
            return "failed" if failed else "unstable"
        for given in caches:
            self.save(given["key"], given["path"])
        return "passed"

    def download(self, given):
        if "artifactName" in given:
            self.unpack(self.artifacts[given["artifactName"]], given["targetPath"])
            return
        for name in fnmatch.filter(self.artifacts, given["itemPattern"].partition("/")[0]):
            self.unpack(self.artifacts[name], f"{given['targetPath']}/{name}")


class GitLab(Server):
    BUILD = "CI_PIPELINE_ID"

    def play(self):
        parent = recipe("gitlab.yml")
        self.begin("list")
        assert self.shell("\n".join(parent["list"]["script"]), "-e") == 0, self.logs
        generated = self.ws.path / parent["cells"]["trigger"]["include"][0]["artifact"]
        cells = yaml.safe_load(generated.read_text())
        (included,) = cells.pop("include")
        child = yaml.safe_load((self.ws.path / included["local"].lstrip("/")).read_text())
        assert self.steps("plan", child["plan"]) == "passed", self.logs
        states = {
            name: self.steps(name, child[job["extends"]], **job["variables"])
            for name, job in cells.items()
        }
        assert self.steps("keep", child["keep"]) == "passed", self.logs
        return states

    def steps(self, name, job, **env):
        self.begin(name)
        cache, artifacts = job["cache"], job.get("artifacts", {})
        key, (cached,) = cache["key"].replace("$CELL", env.get("CELL", "")), cache["paths"]
        if cache.get("policy") != "push" and key in self.caches:
            self.unpack(self.caches[key], cached)
        for stage, path, stored in self.artifacts.values():
            if stage != job["stage"]:
                self.unpack(stored, path)
        code = self.shell("\n".join(job["script"]), "-eo", "pipefail", **env)
        self.shell("\n".join(job.get("after_script", [])), "-eo", "pipefail", **env)
        wanted = cache.get("policy") != "pull" and (not code or cache.get("when") == "always")
        if wanted and (self.ws.path / cached).exists():
            self.caches[key] = self.pack(cached)
        if artifacts and (not code or artifacts.get("when") == "always"):
            (path,) = artifacts["paths"]
            self.artifacts[name] = job["stage"], path, self.pack(path)
            if "reports" in artifacts:
                self.publish_junit(artifacts["reports"]["junit"])
        allowed = code == job.get("allow_failure", {}).get("exit_codes")
        return "unstable" if allowed else "failed" if code else "passed"


class Jenkins(Server):
    """jenkins.groovy has the steps, and notes the result of each branch."""

    BUILD = "BUILD_NUMBER"

    def play(self):
        self.begin("all")
        text = (RECIPES / "Jenkinsfile").read_text()
        self.ws.write("Jenkinsfile", text.replace("''", repr(self.env.pop("CELLS")), 1))
        store = self.ws.tmp / "server"
        code = self.shell(
            'groovy "$STEPS" Jenkinsfile "$STORE"',
            STEPS=str(ROOT / "tests/lab/jenkins.groovy"),
            STORE=str(store),
            JOB_NAME="fabci",
            JAVA_HOME=str(Path(shutil.which("java")).resolve().parents[1]),
        )
        assert code == 0, self.logs
        noted = json.loads((store / "noted.json").read_text())
        self.junit = noted["junit"]
        assert noted["build"] == ("failed" if "failed" in noted["states"].values() else "ended")
        return noted["states"]
