"""Keeps the passwords and tokens of a command line out of the files that people attach to reports."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from msgspec import Struct, structs

from torchblame.model.workload import Workload

T = TypeVar("T")

MASK = "***"
_LEAST_LENGTH = 6
"""A shorter secret is masked only in the command line, since elsewhere the same letters mostly mean another thing."""
_LOOKED_AT = 200
_SECRET_NAME = re.compile(
    r"[-+\w.]*(password|passwd|passphrase|secret|credentials?|authorization|token"
    r"|(api|access|secret|private|auth|license|wandb)[-_.]?key)",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"([-+\w.]*[-_.])?(key|pass|pwd|auth|sig|signature)", re.IGNORECASE)
"""Such a name often means another thing, so its value must look made up too."""
_MADE_UP = re.compile(r"\d[A-Za-z]+\d+[A-Za-z]|[A-Za-z]\d+[A-Za-z]+\d")
"""Letters and digits take turns, which they seldom do in a name."""
_OF_A_VOCABULARY = re.compile(
    r"(\b|_)(audio|bos|cls|end|eos|first|image|last|mask|max|next|pad|per|sep|start|stop|unk|video)[-_]token$", re.I
)
_NO_SECRETS = {"", "true", "false", "none", "null"}
_QUOTES = "'\""
_INNER_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&?])+""")
"""A word of a shell's line or of an address's query, either of which is passed as one argument."""
_INNER_NAME = re.compile(
    r"""(?<![-\w.])([-\w.]+)(?:=|["']\s*:\s*(?=["'])|(?<=\S):(?=\S))|^([-\w]+): (?:Basic |Bearer |Token )?(?=\S+$)"""
)
"""What comes before a value in a list of settings, in JSON or in a header."""
_INNER_VALUE = re.compile(r""""([^"]*)"|'([^']*)'|([^\s,;&"'{}()\[\]]+)(?=[\s,;&}]|$)""")
_BY_SHAPE = (
    re.compile(r"https?://([\w-]{8,})@"),  # A token in the place of a user.
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),  # The password in an address.
    re.compile(r"\b((?:hf_|gh[opsu]_|github_pat_)\w{20,}|(?:sk|glpat)-[\w-]{20,})"),
    re.compile(r"\bBearer ([\w.~+/=-]+)"),
)


def masked(value: T, workload: Workload | None) -> T:
    """Returns the value, which is text or any nesting of structs and containers, without the workload's secrets."""
    found = _secrets_in(workload.words if workload else ())
    secrets = sorted((each for each in found if each.lower() not in _NO_SECRETS), key=len, reverse=True)
    if not secrets:
        return value
    long = [each for each in secrets if len(each) >= _LEAST_LENGTH]
    # A failure's signature holds its message with a # for each number.
    anywhere = [re.escape(form) for each in long for form in (each, re.sub(r"\d+", "#", each)) if form != "#"]
    as_words = [rf"(?<![\w.-]){re.escape(each)}(?![\w.-])" for each in secrets]

    def without(part: Any, patterns: Sequence[str]) -> Any:
        if type(part) is str:
            return re.sub("|".join(patterns), MASK, part) if patterns else part
        if isinstance(part, Struct):
            patterns = anywhere + as_words if isinstance(part, Workload) else patterns
            fields = structs.asdict(part).items()
            return structs.replace(part, **{name: without(each, patterns) for name, each in fields})
        if isinstance(part, dict):
            return {without(key, patterns): without(each, patterns) for key, each in part.items()}
        return type(part)(without(each, patterns) for each in part) if type(part) in (tuple, list) else part

    result: T = without(value, anywhere)
    return result


def _secrets_in(words: Sequence[str]) -> Iterator[str]:
    for before, word in pairwise(("", *words)):
        name, _, value = word.partition("=")
        inner = _INNER_WORD.findall(word)
        is_option = before.startswith("-") or before.isupper()  # As yacs takes them.
        if is_option and _is_secret(before, word) and not word.startswith("--"):
            yield word.strip(_QUOTES)
        elif _is_secret(name, value) and (name.startswith("-") or " " not in value or len(inner) == 1):
            yield value.strip(_QUOTES)
        elif len(inner) > 1:
            yield from _secrets_in(inner)
        yield from _inner_secrets(word)
        for shape in _BY_SHAPE:
            yield from shape.findall(word)


def _inner_secrets(word: str) -> Iterator[str]:
    for found in _INNER_NAME.finditer(word):
        name = found[1] or found[2]
        if _DOUBTFUL_NAME.fullmatch(name) or _SECRET_NAME.fullmatch(name):
            value = "".join(held.groups("")) if (held := _INNER_VALUE.match(word, found.end())) else ""
            if _is_secret(name, value):
                yield value


def _is_secret(name: str, value: str) -> bool:
    if _DOUBTFUL_NAME.fullmatch(name) and _MADE_UP.search(value[:_LOOKED_AT]):
        return True
    return bool(_SECRET_NAME.fullmatch(name)) and not _OF_A_VOCABULARY.search(name)
