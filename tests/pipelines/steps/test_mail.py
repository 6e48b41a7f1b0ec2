"""Against a real SMTP server on loopback."""

import contextlib
import email
import email.policy
import socket
import ssl
import subprocess

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.lab.workspace import require

PASSWORD = "correct-horse-1"
pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data")


class Inbox(list):
    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.delivered_to, message.login = envelope.rcpt_tos, session.auth_data
        self.append(message)
        return "250 OK"


def log_in(server, session, envelope, mechanism, given):
    right = given.password.decode() == PASSWORD
    return AuthResult(success=right, handled=False, auth_data=given.login.decode())


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    require("openssl")
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=lab"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    return path


@pytest.fixture
def serve(ws, certificate):
    """Starts a server, and writes the settings that lead to it."""

    def start(security, **settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate)
        options = {
            "none": {},
            "starttls": {"tls_context": context, "require_starttls": True},
            "ssl": {"ssl_context": context, "auth_require_tls": False},
        }[security]
        inbox = Inbox()
        server = Controller(
            inbox, "127.0.0.1", port, server_hostname="lab", authenticator=log_in, **options
        )
        server.start()
        servers.callback(server.stop)
        table = {"host": "127.0.0.1", "port": port, "security": security, "to": "a@lab.invalid"}
        lines = [f"{key} = {value!r}" for key, value in (table | settings).items()]
        ws.write("fabci.toml", "\n".join(["[mail]", *lines]))
        return inbox

    with contextlib.ExitStack() as servers:
        yield start


def test_the_message(step, serve, report):
    inbox = serve("none")
    report.remember("release", {"is_release": True, "version": "2.2.0"})
    env = {"JOB_NAME": "ofi/PR-7\nBcc: x@lab.invalid"}
    assert "would send" in step("send-summary", "--dry-run").stderr and not inbox
    step("send-summary", "--to", "a@lab.invalid,B <b@lab.invalid>", env=env)
    (message,) = inbox
    assert message.delivered_to == ["a@lab.invalid", "b@lab.invalid"]
    assert message["Subject"].strip() == (
        "[ofi/PR-7 Bcc: x@lab.invalid] Release 2.2.0 FAILED: 1 passed, 1 failed"
    )
    text, html = (message.get_body([kind]).get_content() for kind in ("plain", "html"))
    assert "FAIL unit: <b>bad</b>" in text and "größe <script>" in text
    assert "größe &lt;script&gt;" in html and "<b>" not in html and ">Failed</h1>" in html
    assert [part.get_filename() for part in message.iter_attachments()] == ["report.html"]


@pytest.mark.parametrize("security", ["starttls", "ssl"])
def test_a_login_needs_a_trusted_server_and_the_password(
    step, serve, report, certificate, security
):
    inbox = serve(security, user="ci")
    env = {"SMTP_PASSWORD": PASSWORD}
    assert "certificate verify failed" in step("send-summary", env=env, code=65).stderr
    env["FABCI_MAIL_CA_FILE"] = certificate
    wrong = step("send-summary", env=env | {"SMTP_PASSWORD": "wrong-horse-2"}, code=65)
    assert "535" in wrong.stderr and "wrong-horse" not in wrong.text and not inbox
    assert PASSWORD not in step("summarize", "--send-mail", "--verbose", env=env).text
    (message,) = inbox
    assert message.login == "ci" and "good" in message.get_body(["plain"]).get_content()


def test_what_the_server_refuses_is_named(step, serve):
    inbox = serve("none")
    done = step("send-summary", "--to", "nobody@lab.invalid,a@lab.invalid", code=65)
    assert "nobody@lab.invalid (550 no such user). The others got it" in done.stderr
    assert "STARTTLS" in step("send-summary", "--security", "starttls", code=65).stderr
    assert [message["Subject"] for message in inbox] == [
        "[libfabric] NO TEST PASSED: 0 passed, 0 failed"
    ]


def test_bad_settings_send_nothing(step, serve):
    assert "no mail server" in step("send-summary", code=2).stderr
    inbox = serve("none")
    for flags, message in [
        (["--to", "someone"], "is not a mail address"),
        (["--to", "a@lab.invalid;b@lab.invalid"], "is not a mail address"),
        (["--to", "a@lab.invalid."], "is not a mail address"),
        (["--to", "a@lab..invalid"], "is not a mail address"),
        (["--sender", "a@lab.invalid\nBcc: b@lab.invalid"], "is not a mail address"),
        (["--user", "ci"], "to hide the password"),
        (["--user", "ci", "--security", "ssl"], "SMTP_PASSWORD must hold"),
        (["--smtp-port", "70000"], "is not a port"),
    ]:
        assert message in step("send-summary", *flags, code=2).stderr
    assert not inbox
