"""What every stored file has: the number of its format."""

import msgspec

from torchblame.model.errors import UsageError


class _Numbered(msgspec.Struct):
    format: int


def refuse_newer(content: bytes | str, known: int, name: object, advice: str = "Upgrade to use it.") -> None:
    if (found := msgspec.json.decode(content, type=_Numbered).format) > known:
        raise UsageError(f"{name} has format {found}, from a newer torchblame. {advice}")
