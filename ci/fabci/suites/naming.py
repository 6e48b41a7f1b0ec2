"""Names suites, so that the results of different programs do not replace each other.

A suite's name stays short and the same on every machine, so it cannot hold everything that
distinguishes two programs. The suite stores a digest of that as a property. The digest enters the
name only when the report already has another program's results under the plain name.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.results.identity import identify
from fabci.suites.shards import Shard
from fabci.suites.wrapper import Wrapper

PROGRAM = "program"
"""The property of a suite that holds the digest."""


@dataclass(frozen=True)
class SuiteName:
    """A suite's name in the report, and the digest of the program that it tests."""

    text: str
    digest: str

    @property
    def properties(self) -> dict[str, str]:
        """What the suite must store, so that a later run can recognise its own results."""
        return {PROGRAM: self.digest}


def digest_of(program: object) -> str:
    return short_digest(str(program))


def name_suite(
    context: Context,
    kind: str,
    parts: Sequence[str],
    program: object,
    shard: Shard = Shard(),  # noqa: B008
) -> SuiteName:
    """Return `kind(part-part-shard)`, or a longer name if another program has that one.

    `program` is any value whose text differs between programs, and is the same in a second run of
    one program, even after it has been rebuilt.
    """
    digest = digest_of(program)
    if wrapper := Wrapper.of(context.settings):
        parts = [*parts, wrapper.label]

    def name_with(*more: str) -> str:
        return str(context.supervisor.secrets.mask_all(f"{kind}({'-'.join([*parts, *more])})"))

    plain, longer = name_with(*shard.name_parts), name_with(digest, *shard.name_parts)
    if context.dry_run:
        return SuiteName(plain, digest)
    # All shards of one program must get the same name, whichever of them runs first.
    suites = context.report.out.read().suites
    owners = {(identify(s.name, {}).name, s.properties.get(PROGRAM, digest)) for s in suites}
    plain_owners = {owner for name, owner in owners if name == identify(plain, {}).name}
    is_taken = bool(plain_owners) and digest not in plain_owners
    has_longer = (identify(longer, {}).name, digest) in owners
    if context.report.again and plain in context.report.again.suites and not has_longer:
        is_taken = False  # the settings may have changed since the run that is being repeated
    return SuiteName(longer if is_taken or has_longer else plain, digest)


def build_choices(settings: Settings) -> list[object]:
    """Return the settings that make a build a different program, and not just a newer version."""
    # Imported here, so that a task which builds nothing does not load the build code.
    from fabci.builds.sources import checkout_around

    options = settings.build
    has_no_upstream = not settings.recipes[settings.project].source
    source = settings.source or checkout_around(settings.project, any_name=has_no_upstream)
    return [source, options.configure_flags, sorted(options.env.items())]


def network_choices(settings: Settings) -> list[str]:
    """Return the user's interface, if any. A pass on one must not replace a failure on another."""
    return [settings.ssh.interface] if settings.ssh.interface else []
