"""Sums up a sanitizer's report in one line that is the same wherever the same bug strikes.

A signature has the kind of the error and the top of its stack, and no address, size or process id.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

DIRECT_LEAK, INDIRECT_LEAK = "LeakSanitizer: direct leak", "LeakSanitizer: indirect leak"
"""How the signatures of leaks start."""
_MOST_FRAMES, _LONGEST_NAME = 3, 60
_FRAME = re.compile(r"#(?P<number>\d+) +(?:0x[0-9a-f]+ +)?(?:in )?(?P<rest>.+)")
_MODULE = re.compile(r" ?\((?P<module>[^()]*\+0x[0-9a-f]+|<unknown module>)\)(?: \(BuildId.*)?$")
_LOCATION = re.compile(r" (?P<file>\S+?):(?P<line>\d+)(?::\d+)?$")
_RUNTIME = re.compile(
    r"^(?:__interceptor_|___interceptor_|__[a-z]{1,2}san|__sanitizer|operator (?:new|delete))"
    r"|libsanitizer/|compiler-rt/|\blib[a-z]{1,2}san\.so|\blibclang_rt\.|\blibc\.so|\.\./sysdeps/"
    # clang links its runtime into the program, where it has no lines.
    r"|^(?:[cm]alloc|realloc(?:array)?|free|(?:posix_)?memalign|aligned_alloc|(?:mem|str)[a-z]+"
    r"|v?(?:s|sn|f|as)?printf(?:_common.*)?|pthread_\w+)(?:$| (?:<null> )?\()"
)
_CALLER_OF_TESTS = re.compile(r"main$|.*::TestBody$|__libc_start|start_thread$|testing::")
_ERROR = re.compile(r"(?:ERROR|WARNING): (\w+Sanitizer): (?:attempting )?([A-Za-z][\w -]*)")
_AFTER_KIND = re.compile(r" (?:on|in|at|of|for) .*| 0x.*")
_LEAK = re.compile(r"(Direct|Indirect) leak of")
_UNDEFINED = re.compile(
    r"(?:(?P<file>\S+?):(?P<line>\d+)(?::\d+)?|\S+): runtime error: (?P<what>.+)"
)
_VALUE = re.compile(r"(?<![\w'\[])-?(?:0x[0-9a-f]+|\d[\d.e+]*)")
_OTHER_ACCESS = re.compile(r"Previous (?:atomic )?(?:read|write) of")


class _Frame(NamedTuple):
    function: str
    """Its name. Without symbols, that is its module and offset."""
    place: str

    def __str__(self) -> str:
        return f"{self.function} ({self.place})" if self.place else self.function


def signature(first_line: str, lines: Sequence[str]) -> str:
    """Return a report's signature, or an empty string if it does not say where the error is."""
    frames = _stack(lines)
    if undefined := _UNDEFINED.search(first_line):
        what = _VALUE.sub("N", undefined["what"].partition(": ")[0].replace("; ", ", "))
        place = undefined["file"] and _place(undefined)
        where = _Frame(frames[0].function, place or frames[0].place) if frames else place
        return f"UndefinedBehaviorSanitizer: {what} in {where}" if where else ""
    if leak := _LEAK.search(first_line):
        what = DIRECT_LEAK if leak[1] == "Direct" else INDIRECT_LEAK
    elif error := _ERROR.search(first_line):
        what = f"{error[1]}: {_AFTER_KIND.sub('', error[2]).strip()}"
    else:
        return ""
    if not frames:
        return ""
    other = list(itertools.dropwhile(lambda line: not _OTHER_ACCESS.search(line), lines))
    if what.endswith("data race"):  # either access may come first
        accesses = sorted({str(stack[0]) for stack in (frames, _stack(other)) if stack})
        return f"{what} in {' and '.join(accesses)}"
    callers = itertools.takewhile(lambda one: not _CALLER_OF_TESTS.match(one.function), frames)
    names = [frame.function for frame in itertools.islice(callers, 1, _MOST_FRAMES)]
    return " < ".join([f"{what} in {frames[0]}", *names])


def _stack(lines: Sequence[str]) -> list[_Frame]:
    """Return the first stack in the lines, without the frames of the sanitizer and of libc."""
    texts = list(_first_stack(lines))
    return [_frame(text) for text in texts if not _RUNTIME.search(text)] or [
        _frame(text) for text in texts[:1]
    ]


def _first_stack(lines: Sequence[str]) -> Iterator[str]:
    for position, found in enumerate(filter(None, map(_FRAME.search, lines))):
        if position and found["number"] == "0":
            return
        yield found["rest"].strip()


def _frame(text: str) -> _Frame:
    module = _MODULE.search(text)
    text = text[: module.start()] if module else text
    location = _LOCATION.search(text)
    text = text[: location.start()] if location else text
    name = text.replace("(anonymous namespace)::", "").replace("<null>", "").partition("(")[0]
    # gcc names the copies that it makes of a function as in `fill.constprop.0`.
    name = re.sub(r"\.(?:part|isra|constprop|cold)\b.*| /.*", "", name).strip()[:_LONGEST_NAME]
    in_module = module["module"].rpartition("/")[2] if module else "?"
    return _Frame(name or in_module, _place(location) if location else "")


def _place(found: re.Match[str]) -> str:
    return f"{found['file'].rpartition('/')[2]}:{found['line']}"
