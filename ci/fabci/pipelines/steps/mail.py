"""Sends the report's summary by mail, over SMTP."""

import contextlib
import os
import re
import smtplib
import socket
import ssl
from email.errors import HeaderParseError
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, make_msgid
from html import escape

from fabci.config.pipeline import Mail
from fabci.context.context import Context
from fabci.model.errors import InfrastructureError, UsageError, explain
from fabci.model.text import head_and_tail, printable
from fabci.pipelines.steps.summary import ReportSummary
from fabci.reports.directory import HTML
from fabci.reports.failures import group_failures
from fabci.reports.html import render_html
from fabci.reports.html.page import headline
from fabci.reports.summary import verdict_line

PASSWORD = "SMTP_PASSWORD"
_PORTS = {"starttls": 587, "ssl": 465, "none": 25}
# With both parts and their encoding, these keep a message below the 10 MB that most servers take.
_HALF_TEXT_LIMIT, _LARGEST_ATTACHMENT = 200_000, 4 << 20
_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w.-]+", re.ASCII)


def send_summary(context: Context, summary: ReportSummary) -> None:
    """Mail the summary as `[mail]` says. Raises InfrastructureError if a recipient is refused."""
    mail = context.settings.mail
    host, port = _server(mail)
    message = _message(mail, summary)
    what = f'"{message["Subject"]}" to {", ".join(mail.to)} through {host}:{port}'
    if context.dry_run:
        context.console.note(f"would send {what}")
        return
    password, tls = _password(mail), _tls(mail)
    try:
        with context.signals.interruptible():
            refused = _deliver(mail, host, port, password, tls, message)
    except smtplib.SMTPRecipientsRefused as error:
        refused = error.recipients
    except (OSError, UnicodeError) as error:
        raise InfrastructureError(f"cannot mail through {host}:{port}: {_cause(error)}") from None
    if refused:
        each = "; ".join(f"{address} ({_reply(*why)})" for address, why in refused.items())
        others = ". The others got it" if len(refused) < len(set(mail.to)) else ""
        raise InfrastructureError(f"{host}:{port} refused the summary for {each}{others}")
    context.console.note(f"sent {what}")


def _server(mail: Mail) -> tuple[str, int]:
    if not mail.host:
        raise UsageError("no mail server: set mail.host, or FABCI_MAIL_HOST")
    if (port := mail.port or _PORTS[mail.security]) > 65535:
        raise UsageError(f"mail.port: {port} is not a port")
    if mail.user and mail.security == "none":
        raise UsageError('mail.user needs mail.security "starttls" or "ssl" to hide the password')
    return mail.host, port


def _password(mail: Mail) -> str:
    password = os.environ.get(PASSWORD, "")
    if mail.user and not password:
        raise UsageError(f"mail.user is set, so the variable {PASSWORD} must hold its password")
    if mail.user and not (mail.user + password).isascii():
        raise UsageError(f"mail.user and {PASSWORD} must be ASCII")
    return password


def _tls(mail: Mail) -> ssl.SSLContext | None:
    try:
        return None if mail.security == "none" else ssl.create_default_context(cafile=mail.ca_file)
    except OSError as error:
        raise UsageError(f"mail.ca_file: cannot use {mail.ca_file}: {explain(error)}") from None


def _message(mail: Mail, summary: ReportSummary) -> EmailMessage:
    if not mail.to:
        raise UsageError("no one to send the summary to: set mail.to, or FABCI_MAIL_TO")
    verdict, here = summary.verdict, socket.gethostname()
    subject = [f"[{mail.title or summary.job}]", summary.release, verdict_line(verdict)]
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    message["Subject"] = " ".join(printable(" ".join(subject)).split())
    message["From"] = _address("sender", mail.sender or f"fabci@{here}")
    message["To"] = ", ".join(_address("to", one) for one in mail.to)
    message["Date"] = formatdate()
    message["Message-ID"] = make_msgid(domain=here)
    message["Auto-Submitted"] = "auto-generated"
    text = head_and_tail(printable(summary.text), 0, _HALF_TEXT_LIMIT, _HALF_TEXT_LIMIT)
    message.set_content(text)
    message.add_alternative(_html(summary, text), subtype="html")
    if mail.attach:
        page = b"".join(render_html(verdict, summary.report.ci_build, summary.release))
        if len(page) <= _LARGEST_ATTACHMENT:
            message.add_attachment(page, "text", "html", filename=HTML, params={"charset": "utf-8"})
    return message


def _html(summary: ReportSummary, text: str) -> str:
    """Render the headline of report.html and the text, without scripts, which mail readers drop."""
    report = summary.report
    failures = group_failures(summary.verdict.suites)
    fields = headline(summary.verdict, failures, report.ci_build, summary.release)
    colour = {"passed": "#1a7f37", "skipped": "#59636e"}.get(fields["tone"], "#cf222e")
    return (
        '<!doctype html>\n<html lang="en"><body style="font-family: sans-serif">\n'
        f'<h1 style="color: {colour}">{fields["verdict"]}</h1>\n'
        f"<p>{fields['explanation']}</p>\n<ul>{fields['facts']}</ul>\n"
        f"<pre>{escape(text, quote=False)}</pre>\n</body></html>\n"
    )


def _address(key: str, text: str) -> str:
    """Return `text` if it is exactly one mail address, and otherwise raise UsageError.

    It is parsed as the header will be, because a header silently drops what it cannot parse.
    """
    try:
        found = [one.addr_spec for one in SMTP.header_factory("To", text).addresses]
    except (AttributeError, IndexError, ValueError, HeaderParseError):
        found = []
    is_one = len(found) == 1 and text.count("@") == 1 and _ADDRESS.fullmatch(found[0])
    if not text.isprintable() or not is_one:
        raise UsageError(f'mail.{key}: "{text}" is not a mail address')
    return text


def _deliver(
    mail: Mail,
    host: str,
    port: int,
    password: str,
    context: ssl.SSLContext | None,
    message: EmailMessage,
) -> dict[str, tuple[int, bytes]]:
    """Send the message, and return the server's reply for each recipient that it refused."""
    here = socket.gethostname()  # smtplib would ask DNS, which can take long
    server = (
        smtplib.SMTP_SSL(host, port, here, timeout=mail.timeout, context=context)
        if mail.security == "ssl"
        else smtplib.SMTP(host, port, here, mail.timeout)
    )
    with contextlib.closing(server):
        if mail.security == "starttls":
            server.starttls(context=context)
        if mail.user:
            server.login(mail.user, password)
        refused = server.send_message(message)
        with contextlib.suppress(OSError):  # the message has been accepted
            server.quit()
    return refused


def _cause(error: Exception) -> str:
    if isinstance(error, smtplib.SMTPResponseException):
        return _reply(error.smtp_code, error.smtp_error)
    return explain(error)


def _reply(code: int, text: bytes | str) -> str:
    return f"{code} {text.decode(errors='replace') if isinstance(text, bytes) else text}"
