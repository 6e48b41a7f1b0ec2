"""The notice for a user's exclude pattern that matches no test, as a misspelt one does."""

from collections.abc import Callable, Collection, Mapping

from fabci.context.context import Context

_MOST_SHOWN = 10


def note_unused_excludes(
    context: Context, patterns: Mapping[str, Callable[[str], object]], names: Collection[str]
) -> None:
    """Warn of each pattern that matches none of `names`. Say nothing if no test is known.

    `patterns` maps the text to show to the function that matches. `names` are all the tests that
    the suite has, so that a filter or a shard does not make a pattern look unused.
    """
    if names:
        note_patterns(context, [text for text, hit in patterns.items() if not any(map(hit, names))])


def note_patterns(context: Context, unused: list[str]) -> None:
    """Warn of patterns that are known to match no test."""
    for text in unused[:_MOST_SHOWN]:
        context.console.warn(f"the exclude pattern {text} matches no test")
    if len(unused) > _MOST_SHOWN:
        context.console.warn(f"{len(unused) - _MOST_SHOWN} more exclude patterns match no test")
