"""Run a command, and measure it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

THREADS = 2
_POLL_SECONDS = 0.02

Command = Sequence[str | int | Path]


class CommandFailed(Exception):
    pass


class Memory(NamedTuple):
    """Bytes, summed over a process and its descendants."""

    time: float
    resident: int
    anonymous: int


@dataclass(frozen=True)
class Measurement:
    seconds: float
    stdout: str
    stderr: str
    memory: list[Memory]


def job(script: str, *arguments: str | int | Path, python: Path | str = sys.executable) -> Command:
    return [python, Path(__file__).parent / "jobs" / script, *arguments]


def quantkit(*arguments: str | int | Path) -> Command:
    return [Path(sys.executable).with_name("quantkit"), *arguments]


def measure(
    command: Command,
    variables: Mapping[str, str] | None = None,
    watch_memory: bool = False,
    status: int = 0,
) -> Measurement:
    """Watching memory takes some processor time, so comparisons of speed go without."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, memory = time.perf_counter(), []
        environment = {**os.environ, **(variables or {})}
        with subprocess.Popen(words, stdout=out, stderr=err, env=environment) as process:
            while watch_memory and process.poll() is None:
                memory.append(_memory(process.pid))
                time.sleep(_POLL_SECONDS)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        result = Measurement(seconds, out.read(), err.read(), memory)
    if process.returncode != status:
        raise CommandFailed(
            f"{' '.join(words)} gave {process.returncode}:\n{result.stderr[-2000:]}"
        )
    return result


def _memory(pid: int) -> Memory:
    # A set, because until a new child execs it reports its parent's memory as its own.
    usages = set()
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                usages.add(process.memory_info())
    resident = sum(usage.rss for usage in usages)
    return Memory(time.time(), resident, resident - sum(usage.shared for usage in usages))
