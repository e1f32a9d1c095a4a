"""Python source as lines of coloured tokens. Tokens are data, and whoever shows them escapes them."""

import linecache
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String, is_token_subtype

from torchblame.driver.report.text import file_name
from torchblame.model.source import Source

SMALLEST_GAP = 4
_STYLES = ((Comment, "c"), (Keyword, "k"), (String, "s"), (Number, "n"), (Name.Function, "f"), (Name.Class, "f"))
_CHANGES = {"+": "added", "-": "removed", "@": "c"}

Tokens = list[tuple[str, str]]
"""The style and the text of each piece of one line."""


class SourceListing(Struct, frozen=True):
    """The lines of a file that matter, and only a few more: a report gets passed on, and a script may hold secrets."""

    file: str
    name: str
    lines: list[tuple[int, Tokens]]


def tokenised(code: str) -> list[Tokens]:
    lines: list[Tokens] = [[]]
    for kind, text in PythonLexer(stripnl=False, ensurenl=False).get_tokens(code):
        style = next((style for family, style in _STYLES if is_token_subtype(kind, family)), "")
        for index, piece in enumerate(text.split("\n")):
            if index:
                lines.append([])
            if lines[-1] and lines[-1][-1][0] == style:
                lines[-1][-1] = style, lines[-1][-1][1] + piece
            elif piece:
                lines[-1].append((style, piece))
    return lines


def tokenised_diff(diff: str) -> list[Tokens]:
    return [[(_CHANGES.get(line[:1], ""), line)] for line in diff.splitlines()]


def listings_of(sources: Iterable[Source], context: int) -> list[SourceListing]:
    by_file: dict[str, dict[int, str]] = defaultdict(dict)
    for source in sources:
        by_file[source.file][source.line] = source.text
    return [SourceListing(file, file_name(file), _excerpt(file, wanted, context)) for file, wanted in by_file.items()]


def _excerpt(file: str, wanted: dict[int, str], context: int) -> list[tuple[int, Tokens]]:
    linecache.checkcache(file)
    text = linecache.getlines(file)
    if any(
        not 0 < number <= len(text) or line not in ("", text[number - 1].strip()) for number, line in wanted.items()
    ):
        # The file is gone or has changed, so only what was recorded can be trusted.
        return [(number, tokenised(line)[0]) for number, line in sorted(wanted.items())]
    numbers: list[int] = []
    for number in sorted(wanted):
        start, end = max(1, number - context), min(len(text), number + context)
        joined = numbers and start - numbers[-1] < SMALLEST_GAP
        numbers += range(numbers[-1] + 1 if joined else start, end + 1)
    lines = _coloured(text, numbers)
    excerpt = []
    for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        block = [(number, text[number - 1]) for _, number in run]
        indent = min((len(line) - len(line.lstrip(" ")) for _, line in block if line.strip()), default=0)
        excerpt += [(number, _dedented(lines[number], indent)) for number, _ in block]
    return excerpt


def _coloured(text: list[str], numbers: list[int]) -> dict[int, Tokens]:
    """Returns the tokens of these lines, each read from the `def` above it, since it may be inside a string.

    Reading whole files would take too long.
    """
    starts = [1, *(number for number, line in enumerate(text, 1) if line.lstrip().startswith("def "))]
    ends = {starts[bisect_right(starts, number) - 1]: number for number in numbers}
    return {
        number: tokens
        for start, end in ends.items()
        for number, tokens in zip(range(start, end + 1), tokenised("".join(text[start - 1 : end])), strict=False)
    }


def _dedented(line: Tokens, indent: int) -> Tokens:
    return [(style, text[indent:]) for style, text in line[:1]] + line[1:]
