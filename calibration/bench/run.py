"""Measure quantkit's speed and scale beside its peers. docs/performance.md gives the method."""

import os
import sys
import tempfile
import time
from pathlib import Path

import click
import scale
import speed
import table
from processes import THREADS, CommandFailed
from workbench import FULL, SMALL, Workbench

SECTIONS = {
    "calibrate": speed.calibration,
    "tflite": speed.from_tflite,
    "saved-model": speed.from_saved_model,
    "samples": scale.more_samples,
    "dense": scale.dense_layers,
    "workers": scale.workers,
    "large": scale.large_model,
    "limits": scale.false_sizes,
}


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--small", is_flag=True, help="Tiny sizes, to check that the benchmark runs.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path, resolve_path=True),
    default=Path.home() / ".cache" / "quantkit-bench",
    help="Where environments and networks are kept. A run needs 10 GB more there.",
)
def main(sections: tuple[str, ...], small: bool, cache: Path) -> None:
    if sys.platform != "linux":
        raise click.ClickException("The benchmark reads memory use from Linux's /proc.")
    cache.mkdir(parents=True, exist_ok=True)
    _level_the_field(cache)
    figures, failed = [], []
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        bench = Workbench(SMALL if small else FULL, cache, Path(scratch))
        for name in dict.fromkeys(sections or SECTIONS):
            start = time.perf_counter()
            try:
                for figure in SECTIONS[name](bench):
                    click.echo(" | ".join(filter(None, figure[:4])), err=True)
                    figures.append(figure)
            except CommandFailed as error:
                click.echo(error, err=True)
                failed.append(name)
            click.echo(f"[{name}: {time.perf_counter() - start:.0f} s]", err=True)
    results = table.render(figures)
    click.echo(results)
    if failed:
        raise click.ClickException(f"Not measured: {', '.join(failed)}.")
    if not sections and not small:
        table.update_manual(results)
        click.echo(f"Updated {table.MANUAL}", err=True)


def _level_the_field(cache: Path) -> None:
    """Give every tool the same cores, and compiled bytecode however it was installed."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(cache / "bytecode")


if __name__ == "__main__":
    main()
