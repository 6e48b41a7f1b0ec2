"""PBS Pro and Torque, from stand-ins whose replies are written in their formats."""

import json
import os
import shlex
import subprocess

import pytest

from fabci.config.pipeline import Job
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError
from fabci.pipelines.schedulers.api import JobState, JobStatus, QueueFull, Submission
from fabci.pipelines.schedulers.pbs import Pbs, PbsScheduler, run_marker
from fabci.pipelines.schedulers.recovery import cancel_all
from tests.lab.pipelines import job, toml

PRO, TORQUE = Pbs("pro"), Pbs("torque")
INVALID_JSON = '{"Jobs":{"9.srv":{"job_state":"F","Variable_List":{"BUILD":042},"Exit_status":2}}}'
NO_SERVER = "Connection refused\nqstat: cannot connect to server srv (errno=15010)\n"


def full(job_id="9.srv", variables="A=1", **attributes):
    """As `qstat -f` prints a job, with long lines continued after a tab."""
    lines = [f"Job Id: {job_id}", "    Job_Name = job", "    Job_Owner = ci@login.example.org"]
    path = ":".join(f"/opt/tool{number}/bin" for number in range(9))
    attributes["Variable_List"] = f"PBS_O_HOME=/home/ci,PBS_O_PATH={path},{variables}"
    for name, value in attributes.items():
        for key, text in value.items() if isinstance(value, dict) else [("", value)]:
            line = f"    {name}{'.' * bool(key)}{key} = {text}"
            lines += [line[:78], *(f"\t{line[at : at + 70]}" for at in range(78, len(line), 70))]
    return "\n".join([*lines, "", ""])


def as_json(jobs):
    heading = {"timestamp": 1700000000, "pbs_version": "22.05.11", "pbs_server": "srv"}
    return json.dumps(heading | ({"Jobs": jobs} if jobs else {}), indent=4)


def qstat(tools, replies):
    """The first of `replies` whose key the arguments start with."""
    cases = [f"{shlex.quote(start)}*) {reply} ;;" for start, reply in replies.items()]
    tools.define("qstat", "\n".join(["case $* in", *cases, "esac; exit 2"]))


def submission(path, after=(), env=None, name="job", **resources):
    return Submission(Job(name, [], **resources), Command([f"{path}/1.sh"], env or {}), path, after)


@pytest.mark.parametrize(
    ("out", "err", "flavour"),
    [
        ("pbs_version = 22.05.11\n", "", "pro"),
        ("pbs_version = PBSPro_13.1.0.160576\n", "", "pro"),
        ("", "Version: 6.1.2\nCommit: 661e092552de43a785c15d39a3634a541d86898e\n", "torque"),
        ("", "version: 2.5.12\n", "torque"),
    ],
)
def test_the_flavour_is_detected(tools, out, err, flavour):
    qstat(tools, {"--version": tools.reply(out, err)})
    assert PbsScheduler(Pbs()).flavour == flavour


@pytest.mark.slow
def test_another_qstat_is_refused_until_the_flavour_is_set(ws, tools):
    tools.define("qstat", tools.reply("SGE 8.1.9\nusage: qstat [options]\n", code=1))
    jobs = '[[job]]\nname = "job"\nrun = "true"\n'
    ws.write("fabci.toml", jobs)
    refused = ws.run("run-pipeline", "--scheduler", "pbs", "--dry-run", code=65)
    assert "('SGE 8.1.9'). Set pbs.flavour" in refused.stderr
    ws.write("fabci.toml", f'{jobs}[pbs]\nflavour = "torque"\nqueue = "short"')
    shown = ws.run("run-pipeline", "--scheduler", "pbs", "--dry-run").stdout
    assert "-q short -l nodes=1:ppn=1" in shown and not tools.calls("qsub")


@pytest.mark.parametrize(
    ("flavour", "name", "resources"),
    [
        (
            "pro",
            "j2_mpi_gcc-12_2",
            "-l select=2:ncpus=4:mpiprocs=4 -l place=scatter -l walltime=25:01:01",
        ),
        ("torque", "j2_mpi(gcc-12.2)", "-l nodes=2:ppn=4,walltime=25:01:01"),
    ],
)
def test_what_is_submitted(tools, tmp_path, flavour, name, resources):
    tools.define("qsub", 'echo "Charging project 7"; echo "$(grep -c ^qsub "$D/calls").srv.org"')
    pbs = PbsScheduler(Pbs(flavour, queue="other", account="a b", options=["-m", "n"]))
    parents = [pbs.submit(submission(tmp_path)).id for _ in range(2)]
    asked = {"nodes": 2, "cores": 4, "timeout": 90060.5, "partition": "q", "options": ["-p", "5"]}
    handle = pbs.submit(submission(tmp_path, parents, name="2 mpi(gcc-12.2)", **asked))
    assert handle.id == "3.srv.org" and handle.log.name.endswith("-3.out")
    assert shlex.join(tools.calls("qsub")[-1]) == (
        f"qsub -h -r n -j oe -N {shlex.quote(name)} -o {handle.log.name[:-6]}.pbs -q q -A 'a b' "
        f"-W depend=afterok:1.srv.org:2.srv.org {resources} "
        f"-S /bin/sh -v {run_marker(tmp_path)} -m n -p 5"
    )
    pbs.release([*parents, handle.id])
    assert tools.calls("qrls", "qstat") == [["qrls", "1.srv.org", "2.srv.org", "3.srv.org"]]


@pytest.mark.parametrize(
    ("flavour", "resources"),
    [("pro", "-l select=1:ncpus=64:mpiprocs=64 -l place=excl"), ("torque", "-l nodes=1:ppn=64 -n")],
)
def test_a_task_takes_a_whole_node(tmp_path, flavour, resources):
    pbs = PbsScheduler(Pbs(flavour, node_cores=64))
    assert f" {resources} -S" in pbs.describe(submission(tmp_path, is_task=True))


def test_a_list_of_queues_is_refused(tmp_path):
    with pytest.raises(UsageError, match='PBS takes one queue, not "a,b"'):
        PbsScheduler(PRO).describe(submission(tmp_path, partition="a,b"))


@pytest.mark.parametrize(
    ("out", "err", "code", "cause"),
    [("", "qsub: Unknown queue\n", 170, "qsub: Unknown queue"), ("ok\n", "", 0, "no job id in")],
)
def test_a_refusal_gives_the_cause(tools, tmp_path, out, err, code, cause):
    tools.define("qsub", tools.reply(out, err, code))
    with pytest.raises(InfrastructureError, match=f"qsub did not take it: {cause}"):
        PbsScheduler(PRO).submit(submission(tmp_path))


@pytest.mark.parametrize(
    ("nodes", "inherited", "hosts"), [(1, "", ""), (2, "", "/aux/9.srv"), (2, "n1,n2", "n1,n2")]
)
def test_a_job_gets_its_environment_by_its_script(
    tools, tmp_path, monkeypatch, nodes, inherited, hosts
):
    secret = "s3cret, 'it'\r\n#PBS -q $(x)\\"
    own = {"OWN": "042", "FABCI_HOSTS": inherited, "PBS_NODEFILE": "/aux/outer", "DROPPED": "1"}
    for name, value in {**own, "BASH_FUNC_module%%": "() { :; }"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tools.path)
    (tmp_path / "1.sh").write_text(
        '#!/bin/sh\nprintf "%s|" "$S" "$OWN" "$DROPPED" "$FABCI_HOSTS" "$PWD"; echo >&2; exit 3'
    )
    (tmp_path / "1.sh").chmod(0o700)
    tools.define("qsub", 'cat >"$D/spooled"; env >"$D/env"; echo 9.srv')
    asked = submission(tmp_path, env={"S": secret, "DROPPED": None}, nodes=nodes)
    handle = PbsScheduler(PRO).submit(asked)
    assert "s3cret" not in str(tools.calls()) + (tools.path / "env").read_text()

    on_the_node = {"PATH": os.defpath, "PBS_JOBID": "9.srv.org", "PBS_NODEFILE": "/aux/9.srv"}
    ended = subprocess.run(["sh", tools.path / "spooled"], env=on_the_node, cwd="/")
    assert ended.returncode == 3
    assert handle.log.read_bytes().decode() == f"{secret}|042||{hosts}|{tools.path}|\n"


def test_a_parent_that_has_ended_is_not_named(tools, tmp_path):
    """The second ends between the question and the submission."""
    before, after = (
        tools.reply(
            full("2.srv", job_state=state) + full("3.srv", job_state="R"),
            "qstat: Unknown Job Id Error 1.srv\n",
            153,
        )
        for state in "RC"
    )
    tools.define("qstat", f'[ -e "$D/refused" ] && {{ {after}; }}; {before}')
    refusal = tools.reply(err="qsub: submit error (Invalid Job Dependency)\n", code=1)
    tools.define("qsub", f'case $* in *:2.srv*) : >"$D/refused"; {refusal} ;; esac; echo 9.srv')
    handle = PbsScheduler(TORQUE).submit(submission(tmp_path, ["1.srv", "2.srv", "3.srv"]))
    named = [argv[argv.index("-W") + 1] for argv in tools.calls("qsub")]
    assert handle.id == "9.srv" and named == ["depend=afterok:2.srv:3.srv", "depend=afterok:3.srv"]


def test_a_release_fails_only_for_a_job_that_is_still_there(tools):
    gone = "qrls: Unknown Job Id 1.srv\nqrls: Job has finished 2.srv\n"
    tools.define("qrls", tools.reply(err=gone, code=35))
    PbsScheduler(PRO).release(["1.srv", "2.srv"])
    tools.define("qrls", tools.reply(err=f"{gone}qrls: Unauthorized Request 3.srv\n", code=159))
    with pytest.raises(InfrastructureError, match="qrls failed: qrls: Unauthorized Request"):
        PbsScheduler(PRO).release(["1.srv", "2.srv", "3.srv"])


WAITS = "Not Running: Insufficient amount of resource: ncpus (R: 128 A: 12 T: 256) in its queue"
LATE = {"resources_used": {"walltime": "01:00:07"}, "Resource_List": {"walltime": "01:00:00"}}
EARLY = {**LATE, "resources_used": {"walltime": "00:59:59"}}
PRO_JOBS = [
    ({"job_state": "Q", "comment": WAITS}, JobState.PENDING, None),
    ({"job_state": "H"}, JobState.PENDING, None),
    ({"job_state": "Q", "comment": "Can Never Run: Insufficient amount"}, JobState.NEVER, None),
    (
        {"job_state": "H", "comment": "job held, too many failed attempts to run"},
        JobState.NEVER,
        None,
    ),
    ({"job_state": "S"}, JobState.RUNNING, None),
    ({"job_state": "E", "Exit_status": 0}, JobState.RUNNING, None),
    ({"job_state": "M", "substate": 42}, JobState.PENDING, None),
    ({"job_state": "M", "substate": 92}, JobState.ENDED, None),
    ({"job_state": "F", "Exit_status": 0, **LATE}, JobState.ENDED, 0),
    ({"job_state": "F", "Exit_status": 143, "substate": 93}, JobState.ENDED, 143),
    ({"job_state": "F", "Exit_status": 267}, JobState.ENDED, -11),
    ({"job_state": "F", "Exit_status": 143, "substate": 91}, JobState.CANCELLED, None),
    ({"job_state": "F", "Exit_status": 271, **EARLY}, JobState.CANCELLED, None),
    ({"job_state": "F"}, JobState.CANCELLED, None),
    ({"job_state": "F", "Exit_status": 271, **LATE}, JobState.TIMEOUT, None),
    ({"job_state": "F", "Exit_status": -29}, JobState.TIMEOUT, None),
    ({"job_state": "F", "Exit_status": -27}, JobState.OUT_OF_MEMORY, None),
    ({"job_state": "F", "Exit_status": -11}, JobState.NODE_FAIL, None),
]
TORQUE_JOBS = [
    ({"job_state": "Q", "comment": WAITS}, JobState.PENDING, None),
    ({"job_state": "R"}, JobState.RUNNING, None),
    ({"job_state": "C", "exit_status": 0}, JobState.ENDED, 0),
    ({"job_state": "C", "exit_status": 2}, JobState.ENDED, 2),
    ({"job_state": "C"}, JobState.CANCELLED, None),
    ({"job_state": "C", "exit_status": 271}, JobState.CANCELLED, None),
    ({"job_state": "C", "exit_status": 265, **LATE}, JobState.TIMEOUT, None),
    ({"job_state": "C", "exit_status": -11}, JobState.TIMEOUT, None),
    ({"job_state": "C", "exit_status": -10}, JobState.OUT_OF_MEMORY, None),
    ({"job_state": "C", "exit_status": -2}, JobState.NODE_FAIL, None),
]


@pytest.mark.parametrize(
    ("options", "table", "queries"),
    [
        (PRO, PRO_JOBS, ["-x -f -F json"]),
        (PRO, PRO_JOBS, ["-x -f -F json", "-x -f"]),
        (TORQUE, TORQUE_JOBS, ["-f"]),
    ],
    ids=["pro", "pro without json", "torque"],
)
def test_states(tools, options, table, queries):
    jobs = {f"{number}.srv.example.org": row[0] for number, row in enumerate(table)}
    text = "".join(full(one, **shown) for one, shown in jobs.items())
    unknown = f"qstat: Unknown Job Id {'Error ' * (options is TORQUE)}99.srv\n"
    replies = dict.fromkeys(queries, tools.reply(err="qstat: invalid option -- 'F'\n", code=2))
    replies[queries[-1]] = tools.reply(
        as_json(jobs) if "json" in queries[-1] else text, unknown, 153
    )
    qstat(tools, replies)
    ids = [f"{number}.srv" for number in (*range(len(table)), 99)]
    answer = PbsScheduler(options).poll(ids)
    found = [(answer[one].state, answer[one].code) for one in ids]
    assert found == [*(row[1:] for row in table), (JobState.VANISHED, None)]
    assert answer["0.srv"].detail == WAITS
    assert tools.calls() == [["qstat", *query.split(), *ids] for query in queries]


@pytest.mark.parametrize(
    "reply", [INVALID_JSON, '{"Jobs":{"9.srv":{"a":"\\("}}}', as_json({}), "1"]
)
def test_json_that_is_invalid_or_lacks_a_job_is_given_up_for_text(tools, reply):
    text = full(job_state="F", Exit_status=2, variables="F=() {  x = 1\n}")
    qstat(tools, {"-x -f -F json": tools.reply(reply), "-x -f": tools.reply(text)})
    pbs = PbsScheduler(PRO)
    for _ in range(2):
        assert pbs.poll(["9.srv"]) == {"9.srv": JobStatus(JobState.ENDED, 2, "exit status 2")}
    assert ["json" in argv for argv in tools.calls()] == [True, False, False]


def test_a_pipeline_gets_its_verdict_despite_invalid_json(ws, tools):
    finished = tools.reply(full(job_state="F", Exit_status=2))
    only_with_x = "qstat: 9.srv Job has finished, use -x or -H to obtain historical job information"
    replies = {
        "--version": "echo pbs_version = 18.1.4; exit",
        "-x -f -F": tools.reply(INVALID_JSON),
    }
    qstat(tools, {**replies, "-x -f": finished, "-f": tools.reply(err=only_with_x, code=35)})
    tools.define("qsub", 'cat >"$D/spooled"; echo 9.srv')
    tools.define("qrls", 'env -i PBS_JOBID=9.srv sh "$D/spooled" || :')
    ws.write("fabci.toml", '[[job]]\nname = "job"\nrun = "echo said; exit 2"')
    result = ws.run("run-pipeline", "--scheduler", "pbs", code=1)
    assert ws.only_case()["reason"] == "ended with exit 2" and "job | said" in result.text


def run_at_once(tools, first=""):
    """A PBS Pro without history, whose jobs run while they are released."""
    unknown = 'for id; do case $id in *.srv) echo "qstat: Unknown Job Id $id" >&2 ;; esac; done'
    tools.define("qstat", f"{unknown}; exit 153")
    number = 'id=$(grep -c ^qsub "$D/calls").srv'
    tools.define("qsub", f'{first}\n{number}; cat >"$D/$id"; : >"$D/queued"; echo $id')
    run = 'env -i PBS_JOBID=$id sh "$D/$id"'
    tools.define("qrls", f'for id; do {run}; done; rm "$D/queued"')


ON_PBS = ("run-pipeline", "--scheduler", "pbs")
FULL = "qsub: would exceed queue workq's per-user limit\n"


@pytest.mark.parametrize(
    ("said", "may_never_fit"),
    [
        (FULL, False),
        ("qsub: would exceed complex's per-group limit of jobs in 'Q' state", False),
        ("qsub: Maximum number of jobs for user ci already in queue workq", False),
        ("qsub: Maximum number of jobs already in queue for user MSG=total number", False),
        ("qsub: would exceed per-user limit on resource ncpus in queue workq", True),
        ("qsub: would exceed user ci's limit on resource ncpus in complex", True),
    ],
)
def test_a_full_queue_is_told_from_a_refusal(tools, tmp_path, said, may_never_fit):
    tools.define("qsub", tools.reply(err=said, code=38))
    with pytest.raises(QueueFull) as refusal:
        PbsScheduler(PRO).submit(submission(tmp_path))
    assert refusal.value.may_never_fit == may_never_fit


def test_jobs_wait_for_room_in_a_full_queue(ws, tools):
    run_at_once(tools, f'[ ! -e "$D/queued" ] || {{ {tools.reply(err=FULL, code=38)}; }}')
    jobs = toml(job("a", "touch a"), job("b", "test -e a", needs=["a"]), before='pbs.flavour="pro"')
    ws.write("fabci.toml", jobs)
    assert "waiting for room in the queue" in ws.run(*ON_PBS).stderr
    assert ws.outcomes() == {"a": "passed", "b": "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("said", "flags"),
    [
        (FULL, ["--queue-timeout", "0.2"]),
        ("qsub: would exceed limit on resource ncpus in complex", []),
    ],
)
def test_a_job_for_which_there_is_never_room_is_an_error(ws, tools, said, flags):
    run_at_once(tools, tools.reply(err=said, code=38))
    ws.write("fabci.toml", toml(job("a"), before='pbs.flavour = "pro"'))
    ws.run(*ON_PBS, *flags, code=65)
    assert said.strip() in ws.only_case()["reason"]


def test_the_output_that_pbs_delivers_is_shown_masked_and_checked(ws, tools):
    run_at_once(tools)
    report = "==7==ERROR: AddressSanitizer: heap-use-after-free on address 0x1"
    code = f'printf "%s\\n" "node 2 has $A_TOKEN" "{report}" >fabci-out/logs/pipeline/a.pbs'
    settings = toml(job("a", code, env={"A_TOKEN": "hush-hush"}), before='pbs.flavour = "pro"')
    ws.write("fabci.toml", settings)
    assert "a | node 2 has ***" in ws.run(*ON_PBS, code=1).stderr
    assert "AddressSanitizer" in ws.only_case()["reason"]
    assert "node 2 has ***" in ws.log(ws.only_case()["outputs"][0])
    assert not list(ws.path.rglob("*.pbs"))


def test_a_server_without_history_is_asked_without_x_until_it_has_one(tools):
    refusal = "qstat: PBS is not configured to maintain job history 9.srv\n"
    running = as_json({"9.srv": {"job_state": "R"}})
    unknown = "qstat: Unknown Job Id 8.srv\n"
    qstat(
        tools, {"-x": tools.reply(as_json({}), refusal), "-f": tools.reply(running, unknown, 153)}
    )
    pbs = PbsScheduler(PRO)
    for _ in range(2):
        answer = pbs.poll(["8.srv", "9.srv"])
        assert answer == {
            "8.srv": JobStatus(JobState.VANISHED),
            "9.srv": JobStatus(JobState.RUNNING),
        }
    assert ["-x" in argv for argv in tools.calls()] == [True, False, False]

    hint = "qstat: 9.srv Job has finished, use -x or -H to obtain historical job information\n"
    finished = as_json({"9.srv": {"job_state": "F", "Exit_status": 1}})
    qstat(tools, {"-x": tools.reply(finished), "-f": tools.reply(as_json({}), hint, 35)})
    assert pbs.poll(["9.srv"])["9.srv"].code == 1


@pytest.mark.parametrize("options", [PRO, TORQUE], ids=["pro", "torque"])
@pytest.mark.parametrize(
    ("out", "err", "code"),
    [
        ("", NO_SERVER, 255),
        ("", "", 0),
        (full("8.srv", job_state="R"), NO_SERVER, 255),
        ("", f"{NO_SERVER}qstat: Unknown Job Id 8.srv\n", 153),
    ],
    ids=["refused", "empty", "lost midway", "back midway"],
)
def test_an_outage_is_no_answer(tools, tmp_path, options, out, err, code):
    tools.define("qstat", tools.reply(out, err, code))
    assert PbsScheduler(options).poll(["8.srv", "9.srv"]) is None
    assert PbsScheduler(options).unfinished_jobs(tmp_path, ["8.srv", "9.srv"]) is None


@pytest.mark.parametrize("count", [2, 200])
def test_a_poll_takes_one_query_however_many_jobs_there_are(tools, monkeypatch, count):
    monkeypatch.setenv("PBS_QSTAT_NO_COMPLETE", "1")
    ids = [f"{number}.srv" for number in range(count)]
    text = "".join(full(one, job_state="C", exit_status=0) for one in ids)
    tools.define("qstat", f'[ -z "$PBS_QSTAT_NO_COMPLETE" ] || exit; {tools.reply(text)}')
    assert [status.code for status in PbsScheduler(TORQUE).poll(ids).values()] == [0] * count
    assert len(tools.calls()) == 1


def test_recovery_goes_by_the_mark_and_not_by_the_id(tools, tmp_path):
    """1 was written down and 2 was not. 3 is another's by now, and 4 has ended."""
    mark = run_marker(tmp_path)
    ours = full("1.srv", job_state="R", submit_args=f"-v {mark} -v A=1")
    ours += full("2.srv", mark, job_state="H")
    rest = full("3.srv", run_marker(tmp_path / "other"), job_state="R")
    rest += full("4.srv", mark, job_state="C")
    (tmp_path / "ids").write_text("1.srv\n3.srv\n4.srv\n")
    tools.define("qselect", "printf '%s.srv\\n' 1 2 3 4")
    after = tools.reply(rest, "qstat: Unknown Job Id 1.srv\nqstat: Unknown Job Id 2.srv\n", 153)
    tools.define("qstat", f'grep -q ^qdel "$D/calls" && {{ {after}; }}; {tools.reply(ours + rest)}')
    cancel_all(PbsScheduler(Pbs()), tmp_path)
    assert tools.calls("qdel") == [["qdel", "1.srv", "2.srv"]]
