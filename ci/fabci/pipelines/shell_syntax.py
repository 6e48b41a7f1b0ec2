"""Reads shell code far enough to know how each place in it is quoted, and if it has a pipeline.

It follows the token rules of POSIX sh. Code with a syntax error is read as well as it can be:
the shell will refuse it.
"""

import enum
import functools
import re
from dataclasses import dataclass, field, replace

SLOT = "\0"
"""Stands in the code for a value that is to be filled in. No real command can hold it."""

_OPERATOR = re.compile(r"<<<|<<-?|;;&?|;&|&&|\|\||>[|&]|<&|[;&|()<>\n]")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_WORD_END = " \t\n;&|()<>"
_BEFORE_A_COMMAND = ("!", "{", "do", "elif", "else", "if", "then", "until", "while")
_RUN_MORE_CODE = (".", "eval", "source")
_PARAMETER = re.compile(r"(?:[#!]?(?:\w+|[@*#?$!-])(?:(?P<default>:?[-=?+])|(?P<pattern>[#%]))?)?")
_ANSI_C_BODY = re.compile(r"(?:\\.|[^'\\])*", re.DOTALL)
_QUOTING = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)""", re.DOTALL)


class Quoting(enum.Enum):
    """The kind of quotes around a place in shell code."""

    BARE = enum.auto()
    SINGLE = enum.auto()
    DOUBLE = enum.auto()
    """Within double quotes, or in a here-document that expands variables."""
    LITERAL = enum.auto()
    """In a here-document whose delimiter is quoted."""
    COMMENT = enum.auto()


@dataclass(frozen=True)
class HereDocument:
    delimiter: str
    strips_tabs: bool
    is_quoted: bool

    def ends_at(self, line: str) -> bool:
        return (line.lstrip("\t") if self.strips_tabs else line) == self.delimiter


@dataclass(frozen=True)
class Slot:
    """The place of one `SLOT` in the code."""

    quoting: Quoting
    is_nested: bool = False
    """It is within backticks, `${...}` or a here-document, which have rules of their own."""
    documents: tuple[HereDocument, ...] = ()
    """The here-documents that it is in."""
    obstacle: str = ""
    """If a value cannot be quoted here, the words that say where, such as "in arithmetic"."""


@dataclass
class ShellSyntax:
    """What `read` found in a piece of shell code."""

    slots: list[Slot] = field(default_factory=list)
    may_pipe: bool = False
    """The code has a pipeline, or evaluates other code that may have one, as `eval` does."""


@functools.lru_cache(maxsize=256)
def read(code: str) -> ShellSyntax:
    """Parse shell code. The result is cached, so callers must not change it."""
    _ShellReader(code, syntax := ShellSyntax()).commands()
    return syntax


class _CasePart(enum.Enum):
    """The part of a `case` command that is being read."""

    SUBJECT = enum.auto()
    IN = enum.auto()
    PATTERN = enum.auto()
    BODY = enum.auto()


@dataclass
class _ShellReader:
    """Each method reads one construct, from just after its opening up to just after its end."""

    text: str
    syntax: ShellSyntax
    nesting: int = 0
    documents: tuple[HereDocument, ...] = ()
    obstacle: str = ""
    at: int = 0
    pending: list[HereDocument] = field(default_factory=list)
    """Here-documents whose text begins on the next line."""

    def commands(self, *, until_parenthesis: bool = False) -> None:
        cases: list[_CasePart] = []
        depth, is_command = 0, True
        while self._skip_to_token():
            in_pattern = cases[-1:] == [_CasePart.PATTERN]
            if not in_pattern and self._arithmetic("(("):
                continue
            if not (found := _OPERATOR.match(self.text, self.at)):
                is_command = self._note_word(self._word(), cases, is_command=is_command)
                continue
            operator, self.at, is_command = found[0], found.end(), found[0][0] not in "<>"
            if operator == "\n":
                self._here_documents()
            elif operator in ("<<", "<<-"):
                self._begin_here_document(strips_tabs=operator == "<<-")
            elif in_pattern:
                cases[-1] = _CasePart.BODY if operator == ")" else _CasePart.PATTERN
            elif cases and operator.startswith((";;", ";&")):
                cases[-1] = _CasePart.PATTERN
            elif operator == "|":
                self.syntax.may_pipe = True
            elif operator == ")" and until_parenthesis and not depth:
                return
            else:
                depth += (operator == "(") - (operator == ")")
            if cases[-1:] == [_CasePart.PATTERN] and operator in "(|":
                is_command = False

    def _note_word(self, word: str, cases: list[_CasePart], *, is_command: bool) -> bool:
        """Follow the `case` commands. Return whether the next word may be a reserved one."""
        part = cases[-1] if cases else _CasePart.BODY
        if part in (_CasePart.SUBJECT, _CasePart.IN):
            cases[-1] = _CasePart.IN if part is _CasePart.SUBJECT else _CasePart.PATTERN
            return True
        if is_command and cases and word == "esac":
            cases.pop()
            return True
        if not is_command or part is _CasePart.PATTERN:
            return False
        if word == "case":
            cases.append(_CasePart.SUBJECT)
        self.syntax.may_pipe |= word in _RUN_MORE_CODE or (word == "trap" and "|" in self.text)
        return word in _BEFORE_A_COMMAND

    def _skip_to_token(self) -> bool:
        self._match(_BLANKS)
        if self._take("#"):
            self._note_all(self._up_to("\n"), Quoting.COMMENT)
        return self.at < len(self.text)

    def _word(self) -> str:
        start = self.at
        while self.at < len(self.text) and self.text[self.at] not in _WORD_END:
            self._piece(Quoting.BARE)
        return self.text[start : self.at]

    def _piece(self, quoting: Quoting, *, has_quotes: bool = False) -> None:
        """Read one character, or one quotation or expansion. `has_quotes` lets `"` open one."""
        is_bare = quoting is Quoting.BARE
        if self._take(SLOT):
            self._note(quoting)
        elif self._take(f"\\{SLOT}"):
            self._note(quoting, "after a backslash")
        elif self._take(f"${SLOT}"):
            self._note(quoting, "after a $")
        elif self.text.startswith(("\\", "$$"), self.at):
            self.at += 2
        elif is_bare and self._take("'"):
            self._note_all(self._up_to("'"), Quoting.SINGLE)
            self.at += 1
        elif is_bare and self._take("$'"):
            self._ansi_c_quotation()
        elif (is_bare or has_quotes) and self._take('"'):
            self._pieces_up_to('"', Quoting.DOUBLE)
        elif self._take("`"):
            self._backticks(in_quotes=not is_bare)
        elif self._take("${"):
            self._parameter(quoting)
        elif self._arithmetic("$(("):
            pass
        elif self._take("$("):
            self.commands(until_parenthesis=True)
        else:
            self.at += 1

    def _pieces_up_to(self, end: str, quoting: Quoting, *, has_quotes: bool = False) -> None:
        while self.at < len(self.text) and not self._take(end):
            self._piece(quoting, has_quotes=has_quotes)

    def _ansi_c_quotation(self) -> None:
        """Some shells know `$'...'`. To others it is a `$` before single quotes."""
        body = self._match(_ANSI_C_BODY)[0]
        self._note_all(body, Quoting.SINGLE, "within $'...', which not every sh knows")
        self.at += 1
        if "'" in body:
            self.obstacle = "after $'...\\'...', on whose end shells differ"

    def _backticks(self, *, in_quotes: bool) -> None:
        body = self._match(re.compile(r"(?:\\.|[^`\\])*", re.DOTALL))[0]
        self.at += 1
        escape = r'\\([\\`$"])' if in_quotes else r"\\([\\`$])"
        self._inner(re.sub(escape, r"\1", body)).commands()

    def _parameter(self, quoting: Quoting) -> None:
        found, first = self._match(_PARAMETER), len(self.syntax.slots)
        self.nesting += 1
        # Double quotes around ${name#pattern} do not quote the pattern.
        self._pieces_up_to("}", Quoting.BARE if found["pattern"] else quoting, has_quotes=True)
        self.nesting -= 1
        if not found.lastgroup:
            self._forbid(first, "in this part of ${...}")

    def _arithmetic(self, opening: str) -> bool:
        """Return False, having read nothing, if these are the parentheses of two subshells."""
        start, first, depth = self.at, len(self.syntax.slots), 0
        if not self._take(opening):
            return False
        while self.at < len(self.text) and (depth or self.text[self.at] != ")"):
            depth += (self.text[self.at] == "(") - (self.text[self.at] == ")")
            self._piece(Quoting.BARE)
        if self._take("))"):
            self._forbid(first, "in arithmetic")
            return True
        self.at, self.syntax.slots[first:] = start, []
        return False

    def _begin_here_document(self, *, strips_tabs: bool) -> None:
        self._match(_BLANKS)
        first, word = len(self.syntax.slots), self._word()
        delimiter = _QUOTING.sub(lambda found: found[found.lastindex or 0], word)
        self.pending.append(HereDocument(delimiter, strips_tabs, is_quoted=delimiter != word))
        self._forbid(first, "in the delimiter of a here-document")

    def _here_documents(self) -> None:
        pending, self.pending = self.pending, []
        for document in pending:
            lines = []
            while self.at < len(self.text):
                line = self._line(joins_lines=not document.is_quoted)
                if document.ends_at(line):
                    self._note_all(line, Quoting.BARE, "in the delimiter of a here-document")
                    break
                lines.append(line)
            body = self._inner("\n".join(lines), document)
            if document.is_quoted:
                obstacle = "in a quoted here-document within backticks" * bool(self.nesting)
                body._note_all(body.text, Quoting.LITERAL, obstacle)
            while not document.is_quoted and body.at < len(body.text):
                body._piece(Quoting.DOUBLE)

    def _line(self, *, joins_lines: bool) -> str:
        line = self._match(re.compile(r"(?:\\[\s\S]|.)*" if joins_lines else ".*"))[0]
        self.at += 1
        return line

    def _inner(self, text: str, *documents: HereDocument) -> "_ShellReader":
        within = (*self.documents, *documents)
        return _ShellReader(text, self.syntax, self.nesting + 1, within, self.obstacle)

    def _note(self, quoting: Quoting, obstacle: str = "") -> None:
        slot = Slot(quoting, self.nesting > 0, self.documents, obstacle or self.obstacle)
        self.syntax.slots.append(slot)

    def _note_all(self, text: str, quoting: Quoting, obstacle: str = "") -> None:
        for _ in range(text.count(SLOT)):
            self._note(quoting, obstacle)

    def _forbid(self, first: int, obstacle: str) -> None:
        """Mark the slots from number `first` on as places where a value cannot be quoted."""
        slots = self.syntax.slots
        slots[first:] = [replace(slot, obstacle=obstacle) for slot in slots[first:]]

    def _take(self, literal: str) -> bool:
        if is_next := self.text.startswith(literal, self.at):
            self.at += len(literal)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self.text, self.at)
        assert found, "each pattern also matches the empty text"
        self.at = found.end()
        return found

    def _up_to(self, end: str) -> str:
        return self._match(re.compile(f"[^{end}]*"))[0]
