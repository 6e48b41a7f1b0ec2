"""Measures the links round by round, and measures again those that look dead or slow."""

from collections.abc import Callable, Collection, Sequence

from fabci.model.results import Case
from fabci.suites.fabric.diagnosis import Link, SpeedStandard, hosts_to_blame, links_by_host
from fabci.suites.fabric.rounds import HostPair, Round, into_rounds

MeasureAtOnce = Callable[[str, Sequence[Link]], Sequence[Case | None]]
"""Takes a title and some links, and returns each one's case, or None if it has lost a host."""

_DEAD_LINKS_OF_A_SUSPECT = 2
_MEASUREMENTS_OF_A_SLOW_LINK = 3
_LINKS_THAT_CONFIRM_A_SLOW_HOST = 3


def measure_links(
    rounds: Sequence[Round],
    measure: MeasureAtOnce,
    standard_of: Callable[[Collection[Link]], SpeedStandard],
) -> list[Link]:
    """Return every link of the rounds, with its attempts.

    A dead link takes a time-out to find. So a host whose first links are all dead sits out the
    remaining rounds, and its other links are then tried all at once.
    """
    links: dict[HostPair, Link] = {pair: Link(pair) for pairs in rounds for pair in pairs}

    def attempt(title: str, chosen: Sequence[Link]) -> None:
        for link, case in zip(chosen, measure(title, chosen) if chosen else (), strict=True):
            link.attempts += [case] if case else []

    def is_of_a_suspect(link: Link) -> bool:
        return not suspects.isdisjoint(link.hosts)

    for number, pairs in enumerate(rounds, 1):
        suspects = _suspects(links.values())
        due = [links[pair] for pair in pairs if not is_of_a_suspect(links[pair])]
        attempt(f"round {number} of {len(rounds)}", due)
    attempt("links that may be dead", [link for link in links.values() if not link.successes])
    suspects = _suspects(links.values())
    failed_once = [link for link in links.values() if link.is_dead and len(link.attempts) == 1]
    attempt("links that may be dead", [link for link in failed_once if not is_of_a_suspect(link)])

    # Each new measurement moves the median, which can make other links look slow.
    tries = {pair: len(link.successes) for pair, link in links.items()}
    while slow := [
        pair
        for pair in _to_confirm(links.values(), standard_of(links.values()))
        if tries[pair] < _MEASUREMENTS_OF_A_SLOW_LINK
    ]:
        for pairs in into_rounds(slow):
            attempt("links that may be slow", [links[pair] for pair in pairs])
        tries |= {pair: tries[pair] + 1 for pair in slow}
    return list(links.values())


def _to_confirm(links: Collection[Link], standard: SpeedStandard) -> list[HostPair]:
    """Return the slow links to measure again.

    Only a few links of a slow host are among them, because each would need a round of its own.
    """
    blamed = hosts_to_blame(links, standard)
    examples = {
        link.hosts
        for own in blamed.values()
        for link in [one for one in own if one.successes][:_LINKS_THAT_CONFIRM_A_SLOW_HOST]
    }
    return [
        link.hosts
        for link in links
        if standard.shortfall(link)
        and (link.hosts in examples or blamed.keys().isdisjoint(link.hosts))
    ]


def _suspects(links: Collection[Link]) -> set[str]:
    """Return the hosts that have several dead links, and none that works."""
    return {
        host
        for host, own in links_by_host(links).items()
        if len(own) >= _DEAD_LINKS_OF_A_SUSPECT and all(link.is_dead for link in own)
    }
