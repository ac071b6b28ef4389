"""Gather statistics, or take those that were gathered before."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from quantkit.api.edge_options import edges_of
from quantkit.api.outputs import check_outputs, paths_in
from quantkit.api.run_options import RunOptions
from quantkit.api.source import InputShapes, PathArgument, open_model
from quantkit.calibrator import Statistics, calibrate
from quantkit.data import DataOptions, data_warnings
from quantkit.errors import QuantkitError
from quantkit.execution.cluster import check_cluster
from quantkit.ir import Model
from quantkit.targets import target_named
from quantkit.targets.target import Target


def calibrate_to_file(
    model: Path,
    data: object,
    output: Path,
    *,
    target: str,
    signatures: Sequence[str],
    input_shapes: InputShapes,
    layout: str | None,
    outputs: Sequence[str],
    split_outputs: bool,
    fold_normalization: bool,
    data_options: DataOptions,
    state_pairs: Mapping[str, str],
    custom_op_libraries: Sequence[Path],
    workers: int | None,
    scheduler: str | None,
    checkpoint: Path | None,
) -> tuple[Statistics, list[str]]:
    """Save the statistics, and return them with any warnings. An interrupted run resumes."""
    checkpoint = checkpoint or Path(f"{output}.checkpoint")
    check_outputs([output, checkpoint], paths_in(model, data, custom_op_libraries))
    check_cluster(workers, scheduler)
    running = RunOptions.of(data_options, state_pairs, custom_op_libraries)
    edges = edges_of(outputs, split_outputs, fold_normalization, data_options)
    static = target_named(target).fixed_shapes
    loaded = open_model(model, signatures, input_shapes, layout, static, edges, running.state_pairs)
    loaded = running.applied_to(loaded)
    samples = running.open(data, loaded)
    warnings = data_warnings(samples, loaded)
    stats = calibrate(loaded, samples, workers, scheduler, checkpoint)
    stats.save(output)
    return stats, warnings + stats.warnings


def open_statistics(stats: Statistics | PathArgument | None) -> Statistics | None:
    if isinstance(stats, str | PathLike):
        return Statistics.load(stats)
    if not isinstance(stats, Statistics | None):
        raise QuantkitError(
            f"stats must be a path or Calibrator.statistics(), not {type(stats).__name__}."
        )
    return stats


def check_statistics(stats: Statistics | None, model: Model, target: Target) -> None:
    try:
        if stats is not None:
            stats.check_matches(model)
    except QuantkitError as error:
        if not target.fixed_shapes:
            raise
        raise QuantkitError(
            f"{error} The {target.name} target fixes shapes, which can change the graph: give "
            "that target to `calibrate` or `quantkit.load` too."
        ) from error
