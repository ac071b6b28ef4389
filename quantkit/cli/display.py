"""Show the stage that the work has reached, its share done, and its time left."""

import shutil
from contextlib import suppress
from time import monotonic

import click

from quantkit.escaping import printable

_REDRAW_S = 0.1
# In a log, a long stage shows that it is alive this often.
_LOG_S = 30.0
# A stage's pace is not known before so long.
_SETTLING_S = 2.0


class ProgressDisplay:
    """On a terminal, one line that is redrawn. Elsewhere, a line for each stage."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._stages: set[str] = set()
        self._stage, self._done, self._shown_at = "", 0, 0.0
        # The time and the steps done when the count began. A resumed stage does not begin at 0.
        self._start: tuple[float, int] | None = None

    def __call__(self, stage: str, done: int | None, total: int | None) -> None:
        now = monotonic()
        new = stage != self._stage if self._live else stage not in self._stages
        if stage != self._stage or done is None or done < self._done:
            self._start = None
        self._stage, self._done = stage, done or 0
        if done is not None and self._start is None:
            self._start = now, done
        if not new and now - self._shown_at < (_REDRAW_S if self._live else _LOG_S):
            return
        self._stages.add(stage)
        self._shown_at = now
        counted = done is not None and (self._live or not new)
        line = f"{stage} {self._count(total, now)}" if counted and total else stage
        if self._live:
            self._redraw(line)
        else:
            click.echo(printable(line), err=True)

    def close(self) -> None:
        if self._live and self._stage:
            # After a hangup the terminal is gone.
            with suppress(OSError):
                self._redraw("")

    def _count(self, total: int, now: float) -> str:
        assert self._start is not None
        (since, first), done = self._start, self._done
        text = f"{done}/{total} ({100 * done // total}%)"
        if first < done < total and now - since >= _SETTLING_S:
            text += f", about {_duration((now - since) * (total - done) / (done - first))} left"
        return text

    def _redraw(self, text: str) -> None:
        # Erased with spaces, since not every Windows console reads escape codes.
        width = shutil.get_terminal_size().columns - 1
        click.echo(f"\r{' ' * width}\r{printable(text)[:width]}", err=True, nl=False)


def _duration(seconds: float) -> str:
    return f"{max(round(seconds), 1)} s" if seconds < 90 else f"{round(seconds / 60)} min"
