"""The releases that quantkit knows, and the op versions that each was the first to load."""

import re
from dataclasses import dataclass

from quantkit.exporter.op_versions import RELEASES, min_runtime_version

# A name stands for all of its patch releases, so what came in 2.1.2 is listed under 2.2.
_NEW_VERSIONS = {
    "tflite-2.14": "",
    "litert-1.0": """CAST=6 CONV_2D=8 DEQUANTIZE=6 DILATE=1 DYNAMIC_UPDATE_SLICE=2
        EMBEDDING_LOOKUP=4 FULLY_CONNECTED=13 GATHER=7 GATHER_ND=5 LOG=2 REDUCE_WINDOW=1 RSQRT=3
        STABLEHLO_ADD=1 STABLEHLO_COMPOSITE=1 STABLEHLO_GATHER=1 STABLEHLO_MAXIMUM=1
        STABLEHLO_MINIMUM=1 STABLEHLO_MULTIPLY=1 STABLEHLO_PAD=1 STABLEHLO_REDUCE_WINDOW=1
        STABLEHLO_RNG_BIT_GENERATOR=1 STABLEHLO_SCATTER=1 TRANSPOSE_CONV=5""",
    "litert-1.1": """CAST=7 DYNAMIC_UPDATE_SLICE=3 STABLEHLO_AND=1 STABLEHLO_CASE=1
        STABLEHLO_SHIFT_LEFT=1""",
    "litert-1.2": "TRANSPOSE=7",
    "litert-1.3": "DYNAMIC_UPDATE_SLICE=4",
    "litert-1.4": "",
    "litert-2.0": "PAD=5 PADV2=5 SQRT=2",
    "litert-2.1": "",
    "litert-2.2": """ADD=6 BROADCAST_TO=4 CAST=9 CONCATENATION=7 COS=2 DEQUANTIZE=9
        DYNAMIC_UPDATE_SLICE=6 EMBEDDING_LOOKUP=5 EQUAL=5 FILL=5 FULLY_CONNECTED=14 GATHER=8
        GATHER_ND=6 GELU=3 MUL=8 NOT_EQUAL=4 PACK=5 PAD=6 PADV2=6 QUANTIZE=6 REVERSE_V2=4 SIN=2
        SLICE=8 SOFTMAX=4 SPLIT=5 SPLIT_V=3 TRANSPOSE=9 UNPACK=6""",
    "litert-2.3": "",
    "litert-2.4": "",
}
_PRODUCTS = {"tflite": "TFLite", "litert": "LiteRT"}


@dataclass(frozen=True, order=True)
class Release:
    # From 0 for the oldest.
    position: int
    name: str

    def __str__(self) -> str:
        family, _, version = self.name.partition("-")
        return f"{_PRODUCTS[family]} {version}"

    @property
    def tflite_version(self) -> str:
        """The one that TFLite gives to the newest op that it loads."""
        return min_runtime_version(pair for pair, first in _FIRST.items() if first <= self)


KNOWN = {name: Release(position, name) for position, name in enumerate(_NEW_VERSIONS)}
OLDEST, *_, NEWEST = KNOWN.values()


def _first_releases() -> dict[tuple[str, int], Release]:
    first = {
        (op, version): OLDEST
        for op, releases in RELEASES.items()
        for version, release in enumerate(releases, 1)
        if tuple(map(int, release.split("."))) <= (2, 14)
    }
    for name, row in _NEW_VERSIONS.items():
        for op, highest in (entry.split("=") for entry in row.split()):
            for version in range(1, int(highest) + 1):
                first.setdefault((op, version), KNOWN[name])
    return first


_FIRST = _first_releases()


def first_to_load(op: str, version: int) -> Release:
    """An app brings its own custom ops. What no row has, only the newest release may have."""
    return OLDEST if op == "CUSTOM" else _FIRST.get((op, version), NEWEST)


def release_of(family: str, version: str) -> Release | None:
    """The newest known one that a wheel is not older than, in the family "tflite" or "litert"."""

    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    known = (each for each in KNOWN.values() if each.name.startswith(family))
    return max((each for each in known if numbers(each.name) <= numbers(version)), default=None)
