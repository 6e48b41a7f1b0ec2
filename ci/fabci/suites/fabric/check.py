"""Runs `check-fabric`, and records a case for each host and for each planned link."""

import dataclasses
import functools
import itertools
import resource
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.execution.files import replace_atomically
from fabci.execution.runner import Runner
from fabci.execution.signals import join
from fabci.model import values
from fabci.model.errors import UsageError
from fabci.model.fabric import (
    BANDWIDTH_UNIT,
    FORWARD,
    LATENCY,
    MEDIAN,
    REVERSE,
    SLOW_BELOW,
    link_name,
)
from fabci.model.results import Case, Measurement, NotRunReason, Outcome
from fabci.model.text import first_few, plural
from fabci.reports.heat_map import heat_map_lines
from fabci.reports.summary import short_path
from fabci.results.attempts import not_run
from fabci.suites.fabric import diagnosis
from fabci.suites.fabric.diagnosis import Link, SpeedStandard
from fabci.suites.fabric.inspection import HostState, inspect_hosts
from fabci.suites.fabric.links import measure_links
from fabci.suites.fabric.probes import link_test
from fabci.suites.fabric.rounds import HostPair, Round, plan_rounds, restricted_to
from fabci.suites.naming import SuiteName, name_suite

_HEALTHY_HOSTS = "healthy-hosts.txt"
_MOST_NAMED = 20
_OPEN_FILES = 1 << 16


def check_fabric(context: Context) -> None:
    options, names = context.settings.fabric, list(dict.fromkeys(context.hosts.names))
    if len(names) < 2:
        raise UsageError("check-fabric measures links, so --hosts must name at least two hosts")
    planned = plan_rounds(names, options.rounds)
    if context.dry_run:
        context.console.say("\n".join(_preview(names, planned)))
        return
    healthy_file = _prepare_healthy_file(context)
    _allow_more_open_files(context)
    context.console.note(f"== {_describe_plan(names, planned)}")
    states, transport = inspect_hosts(context, names)
    hosts = {host.name: host for host in states}
    rounds = restricted_to(planned, [host.name for host in states if not host.faults])
    pairs = list(dict.fromkeys(itertools.chain(*planned, *rounds)))
    name = _suite_name(context, names)
    properties = {**name.properties, "transport": transport, "hosts": ",".join(names)}
    with open_suite(context, name.text, properties, len(names) + len(pairs)) as recorder:
        recorder.plan([*names, *itertools.starmap(link_name, pairs)])
        # What is known already is saved and shown before the measurements, which may take minutes.
        faulty = {
            host.name: _add(context, recorder, _faulty_host_case(host), [host.name])
            for host in states
            if host.faults
        }
        standard_of = functools.partial(
            SpeedStandard.of, share=options.slow, floor=options.min_bandwidth
        )
        meter = _LinkMeter(context, recorder, hosts)
        measured = {link.hosts: link for link in measure_links(rounds, meter.measure, standard_of)}
        links = [measured.get(pair) or Link(pair) for pair in pairs]
        standard = standard_of(links)
        recorder.suite.properties[MEDIAN] = f"{standard.bandwidth:g}"
        recorder.suite.properties[SLOW_BELOW] = f"{standard.least_bandwidth:g}"
        host_cases, link_cases = _record(context, recorder, hosts, faulty, links, standard)
    context.console.say("\n".join(["", *heat_map_lines(recorder.suite), ""]))
    _conclude(context, host_cases, link_cases, healthy_file)


def _suite_name(context: Context, names: Sequence[str]) -> SuiteName:
    """Name the suite by what the user chose, since what is detected changes when hosts fail."""
    options = context.settings.fabric
    chosen = [options.transport != "auto" and options.transport, context.settings.ssh.interface]
    parts = [str(part) for part in (*chosen, options.device, options.port) if part]
    return name_suite(context, "fabric", [*parts, *context.hosts.name_parts], sorted(names))


def _describe_plan(names: Sequence[str], rounds: Sequence[Round]) -> str:
    count, every = sum(map(len, rounds)), len(names) * (len(names) - 1) // 2
    in_rounds = f"in {plural(len(rounds), 'round')}"
    if count == every:
        return f"{len(names):,} hosts, and their {count:,} pair{'s' * (count > 1)} {in_rounds}"
    partners = Counter(host for pairs in rounds for pair in pairs for host in pair)
    return (
        f"{len(names):,} hosts, and a sample of {count:,} of their {every:,} pairs {in_rounds}. "
        f"Each host is in at least {min(partners[name] for name in names)}"
    )


def _preview(names: Sequence[str], rounds: Sequence[Round]) -> Iterator[str]:
    yield "# check the device, port, MTU and locked memory of each host"
    for number, pairs in enumerate(rounds, 1):
        yield f"# round {number}: {', '.join(itertools.starmap(link_name, pairs))}"
    yield f"# {_describe_plan(names, rounds)}"


def _prepare_healthy_file(context: Context) -> Path:
    """Remove an earlier check's file, so that a check that breaks off leaves none to be trusted."""
    path = Path(context.settings.fabric.healthy or context.report.out.path / _HEALTHY_HOSTS)
    if path.exists() and not path.is_file():
        raise UsageError(f"--healthy: {path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.resolve() not in (Path(given).resolve() for given in context.settings.hosts):
        path.unlink(missing_ok=True)
    return path


def _allow_more_open_files(context: Context) -> None:
    """Each connection holds pipes, so a few hundred hosts exceed the usual soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    context.held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


@dataclasses.dataclass(frozen=True)
class _LinkMeter:
    """Measures links at the same time. A host that is lost meanwhile gets a fault."""

    context: Context
    recorder: Recorder
    hosts: Mapping[str, HostState]

    def measure(self, title: str, links: Sequence[Link]) -> list[Case | None]:
        context = self.context
        with (
            context.console.running(f"{title}: {len(links)} at once", announce=True),
            ThreadPoolExecutor(context.settings.fabric.jobs) as threads,
        ):
            futures = [threads.submit(self._measure_one, link) for link in links]
            join(futures)
        context.signals.check()
        return [future.result() for future in futures]

    def _measure_one(self, link: Link) -> Case | None:
        context, settings = self.context, self.context.settings
        context.signals.check()
        if self._has_lost_a_host(link):
            return None
        runner = Runner(
            context.supervisor,
            context.hosts.subset(link.hosts),
            Path(settings.out),
            self.recorder.logs / f"attempt-{len(link.attempts) + 1}",
            values.port_range(settings.ports),
            accepted=self.recorder.accepted_diagnostics,
        )
        server, client = (self.hosts[name] for name in link.hosts)
        has_failed = any(attempt.outcome.bad for attempt in link.attempts)
        case = runner.run(link_test(server, client, settings.fabric, has_failed=has_failed))
        return None if self._has_lost_a_host(link) else case

    def _has_lost_a_host(self, link: Link) -> bool:
        for name in link.hosts:
            if lost := self.context.hosts.reached(name).connection.lost:
                self.hosts[name].faults = [str(lost)]
        return any(self.hosts[name].faults for name in link.hosts)


def _record(
    context: Context,
    recorder: Recorder,
    hosts: Mapping[str, HostState],
    recorded: Mapping[str, Case],
    links: Sequence[Link],
    standard: SpeedStandard,
) -> tuple[dict[str, Case], dict[HostPair, Case]]:
    """Record the cases that are not `recorded` yet. Return those of all hosts and all links."""
    between_good_hosts = [link for link in links if not any(hosts[n].faults for n in link.hosts)]
    blamed = diagnosis.hosts_to_blame(between_good_hosts, standard)
    host_cases = {
        name: recorded.get(name)
        or _add(context, recorder, _host_case(host, blamed.get(name, ()), standard), [name])
        for name, host in hosts.items()
    }
    link_cases = {}
    for link in links:
        case = _link_case(link, standard, [n for n in link.hosts if host_cases[n].outcome.bad])
        link_cases[link.hosts] = _add(context, recorder, case, link.hosts if link.attempts else ())
    return host_cases, link_cases


def _add(context: Context, recorder: Recorder, case: Case, hosts: Sequence[str]) -> Case:
    case.hosts = list(hosts)
    case.reproduce = context.reproduce() if case.outcome.bad else ""
    return recorder.add(case, one_of_many=True)


def _faulty_host_case(host: HostState) -> Case:
    return Case(host.name, Outcome.ERROR, "; ".join(host.faults), time.time(), infrastructure=True)


def _host_case(host: HostState, blamed_for: Sequence[Link], standard: SpeedStandard) -> Case:
    name, now = host.name, time.time()
    if host.faults:
        return _faulty_host_case(host)
    if not blamed_for:
        return Case(name, Outcome.PASSED, str(host), now)
    example = blamed_for[0]
    reason = (
        f"{diagnosis.verdict_word(blamed_for)}: all {len(blamed_for)} of its links. "
        f"{link_name(*example.hosts)}: {standard.problem(example)}. On {name}: {host}"
    )
    outputs = example.attempts[-1].outputs
    return Case(name, Outcome.FAILED, reason, now, outputs=outputs, infrastructure=True)


def _link_case(link: Link, standard: SpeedStandard, bad_hosts: Sequence[str]) -> Case:
    """Return a link's case. A fault that a bad host explains is a skip, so that it counts once."""
    excuse = f"{' and '.join(bad_hosts)} {'are' if len(bad_hosts) > 1 else 'is'} bad"
    if not link.attempts:
        outcome = Outcome.SKIPPED if bad_hosts else Outcome.ERROR
        why = excuse if bad_hosts else "it was never measured"
        return not_run(link_name(*link.hosts), outcome, NotRunReason.PREREQUISITE, why)
    case = replace((link.successes or link.attempts)[-1], measurements=_best_figures(link))
    if problem := standard.problem(link):
        fault = f"{diagnosis.verdict_word([link])}: {problem}"
        if bad_hosts:
            return replace(case, outcome=Outcome.SKIPPED, reason=f"{excuse}; this link is {fault}")
        return replace(case, outcome=Outcome.FAILED, reason=fault, infrastructure=True)
    if failures := [one for one in link.attempts if one.outcome.bad]:
        reason = f"flaky: it worked, but one measurement failed: {failures[0].reason}"
        return replace(case, reason=reason, flaky=True, earlier=failures, infrastructure=True)
    return case


def _best_figures(link: Link) -> list[Measurement]:
    figures = [
        Measurement(name, None, value, BANDWIDTH_UNIT, "higher")
        for name, value in zip((FORWARD, REVERSE), link.bandwidths, strict=False)
    ]
    if link.latency:
        figures.append(Measurement(LATENCY, None, link.latency, "us", "lower"))
    return figures


def _conclude(
    context: Context, hosts: Mapping[str, Case], links: Mapping[HostPair, Case], healthy_file: Path
) -> None:
    """Name what is bad, and write the healthy hosts."""
    for title, cases in (("Bad hosts", hosts.values()), ("Bad links", links.values())):
        if bad := [case.name for case in cases if case.outcome.bad]:
            context.console.say(f"{title}: {first_few(bad, _MOST_NAMED)}")
    good_hosts = [name for name, case in hosts.items() if not case.outcome.bad]
    is_good = {pair: case.outcome is Outcome.PASSED for pair, case in links.items()}
    healthy = diagnosis.healthy_hosts(good_hosts, is_good)
    replace_atomically(healthy_file, "".join(f"{name}\n" for name in healthy).encode())
    left_out = [name for name in good_hosts if name not in healthy]
    named = ", ".join(left_out) if len(left_out) <= _MOST_NAMED else f"{len(left_out)} hosts"
    context.console.say(
        f"Healthy hosts: {len(healthy)} of {len(hosts)}, in {short_path(healthy_file)}"
        + f". It leaves out {named}, so that it has no bad link" * bool(left_out)
    )
