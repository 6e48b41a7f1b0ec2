"""Values stay text in a job's `run`, and a failure in a pipeline fails it. Real shells decide."""

import shutil
import subprocess

import msgspec
import pytest

from fabci.config.loading import load_settings
from fabci.config.pipeline import JobSpec, Pipeline
from fabci.model.errors import UsageError
from fabci.pipelines import jobs, shell_code
from fabci.pipelines.shell_code import with_pipefail_shell

SHELLS = [["dash"], ["bash", "--posix"], ["busybox", "sh"], ["mksh"]]
VALUES = [
    "-O2 -g; touch ran",
    'it\'s "a" `touch ran` $(touch ran) $HOME \\ \\\\n * } ) # %s',
    "one\ntouch ran\n'two",
    "",
]


def job_of(code, value="x", options=None, **keys):
    spec = JobSpec("j", run=code, matrix={"v": [value]}, **keys)
    settings = load_settings("/dev/null")
    settings = msgspec.structs.replace(settings, job=[spec], pipeline=options or Pipeline())
    (job,) = jobs.expand(settings, "fabci.toml")
    return job


def run(argv, directory, **options):
    return subprocess.run(argv, cwd=directory, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "code",
    [
        "# don't {v}\nprintf %s {v}",
        'true # a " and `\nprintf %s {v}',
        ": a#'b' $# ${#PWD} $$'#'; printf %s {v}",
        ": \\\n# it's\nprintf %s {v}",
        "printf %s '{v}'",
        'printf %s "{v}"',
        'e=; printf %s "$e{v}"',
        'printf %s "$(printf %s {v})"',
        'printf %s "$(# it\'s )\nprintf %s "{v}")"',
        'printf %s "`printf %s {v}`"',
        'printf %s "`printf %s \\"{v}\\"`"',
        "x=`printf %s '{v}'`; printf %s \"$x\"",
        'x=`y=\\`printf %s {v}\\`; printf %s "$y"`; printf %s "$x"',
        "printf %s ${unset:-{v}}",
        'printf %s "${unset:-{v}}"',
        'printf %s "${unset:-"{v}"}"',
        ': "${unset:-it}\'s"; printf %s {v}',
        'x={v}{v}; printf %s "${x#{v}}"',
        'printf %s "$(case a in b|c) ;; a) printf %s {v};; esac)"',
        'printf %s "$(case a in (a) :;; esac){v}"',
        'printf %s "$(echo case >/dev/null){v}"',
        "case zzz in {v}) exit 1;; esac; case {v} in {v}) printf %s {v};; esac",
        ': $((1 << 2)) "$(( (1) ))"\nprintf %s {v}',
        'printf %s "$( (printf %s {v}) )"',
        ": <<EOF\nit's\nEOF\nprintf %s {v}",
        ": <<A <<-'B'\n\"\nA\n\t'`\n\tB\nprintf %s {v}",
        'cat >f <<EOF\n\'{v}"\nEOF\nx=$(cat f); x=${x#?}; printf %s "${x%?}"',
        'cat >f <<EOF\n$(printf %s {v})\nEOF\nprintf %s "$(cat f)"',
        'cat >f <<EOF\n${unset:-{v}}\nEOF\nprintf %s "$(cat f)"',
        "cat >f <<'EOF'\n{v}\nEOF\nprintf %s \"$(cat f)\"",
        'cat >f <<\\EOF\n{v}\nEOF\nprintf %s "$(cat f)"',
    ],
)
def test_a_value_stays_text(code, tmp_path):
    for value in VALUES:
        filled = job_of(code, value).argv[-1]
        for shell in (one for one in SHELLS if shutil.which(one[0])):
            done = run([*shell, "-ec", filled], tmp_path)
            assert (done.stdout, done.returncode) == (value, 0), (shell, filled, done.stderr)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("code", "value", "problem"),
    [
        ("echo $(({v} + 1))", "a[$(id)]", "in arithmetic"),
        ("(( n = {v} ))", "1; id", "in arithmetic"),
        ("echo $'{v}'", "a b", r"within \$'"),
        ("echo $'it\\'s' {v}", "a b", "shells differ"),
        ("echo \\{v}", "a b", "after a backslash"),
        ("echo ${x:{v}}", "a b", "in this part"),
        ("cat <<{v}\nx\n{v}", "a b", "delimiter"),
        ("cat <<'EOF'\n{v}\nEOF", "a\nEOF\nid", "would end the here-document EOF"),
        ("cat <<EOF\nE{v}\nid\nEOF", "OF", "would end the here-document EOF"),
        ("cat <<-'EOF'\n{v}\nEOF", "a\n\tb", "lose a tab"),
        ("x=`cat <<'EOF'\n{v}\nEOF\n`", "a`b", "within backticks"),
    ],
)
def test_a_value_that_cannot_stay_text_is_refused(code, value, problem):
    with pytest.raises(UsageError, match=f"(?s)of {{v}} .*{problem}.*Set a variable"):
        job_of(code, value)


def test_a_plain_value_is_written_as_it_is():
    assert job_of("echo $(({v} + 1)) $N_{v} # {v}", "4").argv[-1] == "echo $((4 + 1)) $N_4 # 4"


def test_options_of_a_template_stay_words_in_backticks(tmp_path):
    code = shell_code.fill(
        "# eb's\nx=`printf '<%%s>' %(options)s`; echo $x", {"options": "-a 'b `c'"}
    )
    assert run(["sh", "-ec", code], tmp_path).stdout == "<-a><b `c>\n"


@pytest.mark.parametrize(
    "code",
    [
        "(exit 3) | cat",
        "x=$( (exit 3) | cat)",
        "x=`(exit 3) | cat`",
        "case a in a|b) (exit 3) | cat;; esac",
        "eval '(exit 3) | cat'",
        "echo '(exit 3) | cat' >lib; . ./lib",
    ],
)
def test_a_failure_in_a_pipeline_fails_the_job_unless_that_is_turned_off(code, tmp_path):
    def status(**keys):
        return run(with_pipefail_shell(job_of(code, **keys).argv), tmp_path).returncode

    off = Pipeline(pipefail=False)
    assert status() == status(options=off, pipefail=True) == 3
    assert status(pipefail=False) == status(options=off) == 0


@pytest.mark.parametrize("code", ["a || b", "grep 'a|b' f # c | d", "case a in a|b) c >|d;; esac"])
def test_code_without_a_pipeline_needs_only_sh(code):
    assert with_pipefail_shell(job_of(code).argv) == ["sh", "-ec", code]


def test_code_with_a_pipeline_prints_what_it_does_under_sh(tmp_path):
    code = "echo -n 'a\\tb' {a,b} $0 | cat; x=$(false; echo went on); echo $x"
    with_it, without = (with_pipefail_shell(job_of(code, pipefail=on).argv) for on in (True, False))
    ours, plain = run(with_it, tmp_path), run(without, tmp_path)
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)


def test_a_host_without_pipefail_says_so(tmp_path):
    if run(["sh", "-o", "pipefail", "-c", ":"], tmp_path).returncode == 0:
        pytest.skip("this sh has pipefail")
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    done = run(
        with_pipefail_shell(job_of("false | true").argv), tmp_path, env={"PATH": str(tmp_path)}
    )
    assert done.returncode == 65 and "pipefail = false" in done.stderr


def test_a_pipeline_reports_the_failure(ws):
    ws.write("fabci.toml", '[[job]]\nname = "check"\nrun = "false | tee log"\n')
    ws.run("run-pipeline", code=1)
    assert ws.outcomes() == {"check": "failed"}
