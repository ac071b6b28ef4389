"""Progress on standard error, results on standard output, and failures in one line."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

import click

from quantkit import progress
from quantkit.cli.display import ProgressDisplay
from quantkit.errors import QuantkitError
from quantkit.escaping import printable

# Those that ask a process to end. A closed terminal sends SIGHUP, and Windows has SIGBREAK.
_ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]


class ErrorReportingGroup(click.Group):
    """The only place where an error becomes an exit code."""

    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            # On Windows a pipe gets a code page, which may lack the letters of a name.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _signals_as_exits():
                status: int | None = super().main(args, *more, **options)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.UsageError as error:
            command = error.ctx.command_path if error.ctx else "quantkit"
            message = " ".join(error.format_message().split())
            _fail(f"{message} See `{command} --help`.", error.exit_code)
        except click.Abort:
            _fail("Interrupted.", 128 + signal.SIGINT)
        except Exception as error:
            if os.environ.get("QUANTKIT_DEBUG"):
                raise
            _fail(_explain(error), 1)
        sys.exit(status or 0)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            raise click.Abort from None
        except EOFError as error:
            # click would take it for the user's Ctrl-D.
            raise RuntimeError(f"EOFError: {error}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, QuantkitError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Try --effort fast, or a machine with more."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return (
        f"{type(error).__name__}: {error}. This is a bug in quantkit; "
        "QUANTKIT_DEBUG=1 shows where it happened."
    )


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """As exceptions, so that temporary files are removed and child processes stopped."""
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]

    def end(number: int, frame: object) -> NoReturn:
        # A hangup often comes twice, and the second must not cut the cleaning short.
        for other in heeded:
            signal.signal(other, signal.SIG_IGN)
        raise SystemExit(128 + number)

    before = {number: signal.signal(number, end) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _fail(message: str, status: int) -> NoReturn:
    say(f"Error: {' '.join(line.strip() for line in message.splitlines())}")
    sys.exit(status)


def say(text: str) -> None:
    """One line on standard error."""
    click.echo(printable(text), err=True)


@contextmanager
def working() -> Iterator[None]:
    """Show progress, and keep what libraries print out of standard output."""
    display = ProgressDisplay(live=sys.stderr.isatty())
    with _stdout_to_stderr(), closing(display), progress.listen(display):
        yield


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        # A Windows console's stream cannot write to a file that has taken its place.
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
