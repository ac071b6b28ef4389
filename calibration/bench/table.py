"""The table of results, and its place in the manual."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
from environments import REQUIREMENTS

MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"
_PLACE = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


class Figure(NamedTuple):
    what: str
    ours: str
    beside: str
    ratio: str = ""
    goal: str = ""
    met: bool | None = None


def render(figures: list[Figure]) -> str:
    rows = [["Figure", "quantkit", "Beside", "Ratio", "Goal", "Met"], ["---"] * 6]
    rows += [
        [*figure[:-1], {True: "yes", False: "**no**", None: ""}[figure.met]] for figure in figures
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_setting()}\n"


def update_manual(table: str) -> None:
    MANUAL.write_text(_PLACE.sub(lambda _: table, MANUAL.read_text("utf-8")), "utf-8")


def _setting() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    peers = [REQUIREMENTS[peer][0].replace("==", " ") for peer in ("converter", "quantizer")]
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of "
        f"{named[1] if named else platform.machine()}, with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, Python "
        f"{platform.python_version()} and LiteRT {version('ai-edge-litert')}. "
        f"Peers: {' and '.join(peers)}."
    )
