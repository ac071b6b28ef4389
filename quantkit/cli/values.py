"""Read the values of options that are more than a word or a number."""

import re
from collections.abc import Sequence
from decimal import Decimal

import click

_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d)?) *(?:([kmg])(i?))?b?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\d{1,3}([,_]\d{3})+")


def size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    """Bytes: 4000000, 4,000,000, 4MB, 250kB or 64KiB."""
    if text is None:
        return None
    found = _SIZE.fullmatch(re.sub("[,_]", "", text) if _THOUSANDS.fullmatch(text) else text)
    if found:
        number, prefix, binary = found.groups()
        count = Decimal(number) * (1024 if binary else 1000) ** " kmg".index(
            (prefix or " ").lower()
        )
        if prefix or count == int(count):
            return int(count)
    raise click.BadParameter(f"{text!r} is not a size such as 4000000, 4MB or 64KiB.")


def pairs(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise click.BadParameter(f"{text!r} is not of the form {option.metavar}.")
        if found.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice.")
    return found


def shapes(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """NAME=1,64, also written 1x64 or [1, 64]. A ? leaves a size unknown."""
    found = {}
    for name, text in pairs(context, option, texts).items():
        sizes = re.split("[,x]", text.strip("[]() ").rstrip(",").replace("?", "-1"))
        try:
            found[name] = tuple(map(int, sizes))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a shape such as 1,64.") from None
    return found


def numbers(
    context: click.Context, option: click.Parameter, text: str | None
) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.strip("[]()").split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, or a list such as 1,2,3.") from None
