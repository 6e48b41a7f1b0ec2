import shlex
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabci.config.providers import parse_provider
from fabci.model import values
from fabci.model.commands import Command, Ready, fill
from fabci.model.secrets import Secrets


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("0.5", 0.5), ("10m", 600), ("1h30m", 5400), ("250ms", 0.25), (" 2 d", 172800)],
)
def test_durations(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize("text", [0, -1, "", "soon", "nan", "inf", "1x", True, "9" * 400])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="duration"):
        values.duration(text)


def test_small_notations():
    assert values.cpu_list("0-3,17") == [0, 1, 2, 3, 17]
    assert values.size("1.5GiB") == 3 << 29
    assert values.expectation("0, 3,kill,SIGSEGV").statuses == {0, 3, -9, -signal.SIGSEGV}
    assert values.expectation("any").statuses == set(range(256))
    assert values.readiness("log:up: \\d+") == Ready(log="up: \\d+")
    assert values.readiness("port:9228") == Ready(ports=["9228"])


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (values.cpu_list, "3-1", "CPU list"),
        (values.port_range, "80-90", "1024-65535"),
        (values.expectation, "SIGKIL", 'Did you mean "SIGKILL"'),
        (values.expectation, "256", "exit code"),
        (values.readiness, "sockit", 'Did you mean "socket"'),
        (values.readiness, "log:(", "regular expression"),
        (values.command, "A=1", "no program"),
        (values.command, "echo 'open", "closing quotation"),
        (values.command, "true && false", "needs a shell"),
        (values.command, "echo hi; exit 1", "needs a shell"),
        (values.command, "server 2>&1", "needs a shell"),
        (values.command, "a|b", "needs a shell"),
        (values.command, "true\nfalse", "needs a shell"),
        (values.command, "serve {prot}", 'Did you mean "{port}"'),
        (values.regex, "a{99999999999999999999}", "regular expression"),
    ],
)
def test_bad_notation_names_the_cause(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_command_takes_leading_variables_and_keeps_quoted_operators():
    command = values.command("A='x y' fi_rdm \\\n -p tcp;ofi_rxm '&&' B=2\n")
    assert command == Command(["fi_rdm", "-p", "tcp;ofi_rxm", "&&", "B=2"], {"A": "x y"})


@given(st.lists(st.text(), max_size=5))
def test_quoted_arguments_arrive_unchanged(arguments):
    assert values.command(shlex.join(["program", *arguments])).argv == ["program", *arguments]


def test_only_known_placeholders_are_filled():
    assert fill('{"p": {port}} {other} {}', {"{port}": "7"}) == '{"p": 7} {other} {}'


@pytest.mark.parametrize("text", ["verbs;ofi_rxm", "verbs-rxm", "verbs;rxm"])
def test_provider_spellings(text):
    provider = parse_provider(text)
    assert (str(provider), provider.label) == ("verbs;ofi_rxm", "verbs-rxm")


def test_secrets_are_known_by_name_and_in_urls():
    secrets = Secrets()
    secrets.learn({"GH_TOKEN": "ghp_abcdef", "PAT": "abc123456", "PATH": "/usr/bin", "X_KEY": "1"})
    text = "ghp_abcdef abc123456 /usr/bin 1 https://me:pw@host/r ssh://git@host/r"
    assert secrets.mask(text) == "*** *** /usr/bin 1 https://***@host/r ssh://git@host/r"
