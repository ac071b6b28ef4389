"""How fast quantkit is, beside plain inference and the peers."""

import shutil
from collections.abc import Callable, Iterator

from processes import THREADS, Command, job, measure, quantkit
from table import Figure
from workbench import NETWORKS, Workbench

Timer = Callable[[], float]


def calibration(bench: Workbench) -> Iterator[Figure]:
    for name in NETWORKS:
        model, samples = bench.network(name) / "float.tflite", bench.samples(name)
        inference = job("plain_inference.py", model, samples, THREADS)
        whole, start_up, plain = _best(
            bench.size.repeats + 1,
            _timer(calibrate_command(bench, name, bench.size.samples)),
            _timer(calibrate_command(bench, name, 1)),
            lambda inference=inference: float(measure(inference).stdout),
        )
        what = f"{name}: `calibrate`, without its {start_up:.1f} s of start-up"
        ratio = (whole - start_up) / plain
        yield _timed(what, whole - start_up, "plain inference", plain, "at most 2", ratio <= 2)


def from_tflite(bench: Workbench) -> Iterator[Figure]:
    for name in NETWORKS:
        model, output = bench.network(name) / "float.tflite", bench.scratch / "peer.tflite"
        python = bench.python("quantizer")
        ours, peer = _best(
            bench.size.repeats,
            _timer(quantize_command(bench, name, bench.size.samples)),
            _timer(
                job("peer_quantizer.py", model, bench.samples(name), output, THREADS, python=python)
            ),
        )
        what = f"{name}: `quantize` from `float.tflite`"
        yield _timed(what, ours, "litert-quantizer", peer, "at most 0.5", ours <= peer / 2)


def from_saved_model(bench: Workbench) -> Iterator[Figure]:
    cache, blocked = bench.scratch / "lowered", bench.scratch / "blocked"
    # A second run that imported TensorFlow, in any of its processes, would find this and fail.
    blocked.mkdir()
    (blocked / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    for name in NETWORKS:
        command = quantize_command(bench, name, bench.size.samples, "saved_model")

        def first_run(command: Command = command) -> float:
            shutil.rmtree(cache, ignore_errors=True)
            return measure(command, {"QUANTKIT_CACHE": str(cache)}).seconds

        arguments = (
            bench.network(name) / "saved_model",
            bench.samples(name),
            bench.scratch / "peer.tflite",
        )
        first, second, peer = _best(
            bench.size.repeats,
            first_run,
            _timer(command, QUANTKIT_CACHE=str(cache), PYTHONPATH=str(blocked)),
            _timer(job("peer_converter.py", *arguments, python=bench.python("converter"))),
        )
        for run, ours in (("first run", first), ("second run, without TensorFlow", second)):
            what = f"{name}: `quantize` from a SavedModel, {run}"
            yield _timed(what, ours, "TFLiteConverter", peer, "below 1", ours < peer)


def calibrate_command(bench: Workbench, name: str, count: int, output: str = "stats") -> Command:
    model, samples = bench.network(name) / "float.tflite", bench.samples(name, count)
    return quantkit("calibrate", model, "--data", samples, "-o", bench.scratch / output)


def quantize_command(
    bench: Workbench, name: str, count: int, source: str = "float.tflite"
) -> Command:
    options = "--data", bench.samples(name, count), "--recipe", "int8", "--effort", "fast"
    return quantkit(
        "quantize", bench.network(name) / source, *options, "-o", bench.scratch / "int8.tflite"
    )


def _timer(command: Command, **variables: str) -> Timer:
    return lambda: measure(command, variables).seconds


def _best(repeats: int, *timers: Timer) -> list[float]:
    """The least of each timer's results. They take turns, so that a slow spell hits them all."""
    rounds = [[timer() for timer in timers] for _ in range(repeats)]
    return [min(results) for results in zip(*rounds, strict=True)]


def _timed(what: str, ours: float, peer: str, theirs: float, goal: str, met: bool) -> Figure:
    return Figure(
        what, f"{ours:.1f} s", f"{peer}: {theirs:.1f} s", f"{ours / theirs:.2f}", goal, met
    )
