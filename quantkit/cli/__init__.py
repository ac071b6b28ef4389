"""The command line. Its modules import little, so that `--help` answers at once."""

from quantkit.cli.commands import main

__all__ = ["main"]
