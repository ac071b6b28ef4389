"""How fast quantkit is, beside plain inference and the peers."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from processes import THREADS, Command, job, measure, quantkit
from table import Figure
from workbench import NETWORKS, Workbench

Timer = Callable[[], float]
_FAST = "--recipe", "int8", "--effort", "fast"
# The most that each network may take, over the time of what stands beside it.
_OVER_INFERENCE = dict(zip(NETWORKS, (1.6, 2), strict=True))
_OVER_QUANTIZER = dict(zip(NETWORKS, (0.35, 0.5), strict=True))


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
        yield timed(what, whole - start_up, "plain inference", plain, _OVER_INFERENCE[name])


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
        what = f"{name}: `--effort fast` from `float.tflite`"
        yield timed(what, ours, "litert-quantizer", peer, _OVER_QUANTIZER[name])


def from_saved_model(bench: Workbench) -> Iterator[Figure]:
    cache, blocked = bench.scratch / "lowered", bench.scratch / "blocked"
    # A second run that imported TensorFlow, in any of its processes, would find this and fail.
    blocked.mkdir()
    (blocked / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    for name in NETWORKS:
        files = bench.scratch / "ours.tflite", bench.scratch / "peer.tflite"
        model, samples = bench.network(name) / "saved_model", bench.samples(name)
        command = quantkit("quantize", model, "--data", samples, "-o", files[0])

        def first_run(command: Command = command) -> float:
            shutil.rmtree(cache, ignore_errors=True)
            return measure(command, {"QUANTKIT_CACHE": str(cache)}).seconds

        converter = bench.python("converter")
        first, second, peer = _best(
            bench.size.repeats,
            first_run,
            _timer(command, QUANTKIT_CACHE=str(cache), PYTHONPATH=str(blocked)),
            _timer(job("peer_converter.py", model, samples, files[1], python=converter)),
        )
        for run, ours in (("first run", first), ("second run, without TensorFlow", second)):
            what = f"{name}: the default from a SavedModel, {run}"
            yield timed(what, ours, "TFLiteConverter", peer, 1)
        yield _fidelity(bench, name, *files)


def _fidelity(bench: Workbench, name: str, *files: Path) -> Figure:
    count, reference = bench.size.samples, bench.network(name) / "float.tflite"
    scoring = job("score.py", bench.samples(name, 2 * count), count, reference, *files)
    ours, peer = map(float, measure(scoring).stdout.split())
    what = f"{name}: SQNR of that file on {count} other samples"
    return Figure(
        what, f"{ours:.1f} dB", f"TFLiteConverter: {peer:.1f} dB", "", "higher", ours > peer
    )


def calibrate_command(bench: Workbench, name: str, count: int, output: str = "stats") -> Command:
    model, samples = bench.network(name) / "float.tflite", bench.samples(name, count)
    return quantkit("calibrate", model, "--data", samples, "-o", bench.scratch / output)


def quantize_command(bench: Workbench, name: str, count: int) -> Command:
    model, samples = bench.network(name) / "float.tflite", bench.samples(name, count)
    return quantkit(
        "quantize", model, "--data", samples, *_FAST, "-o", bench.scratch / "int8.tflite"
    )


def _timer(command: Command, **variables: str) -> Timer:
    return lambda: measure(command, variables).seconds


def _best(repeats: int, *timers: Timer) -> list[float]:
    """The least of each timer's results. They take turns, so that a slow spell hits them all."""
    rounds = [[timer() for timer in timers] for _ in range(repeats)]
    return [min(results) for results in zip(*rounds, strict=True)]


def timed(what: str, ours: float, peer: str, theirs: float, most: float) -> Figure:
    ratio, beside = ours / theirs, f"{peer}: {theirs:.1f} s"
    return Figure(what, f"{ours:.1f} s", beside, f"{ratio:.2f}", f"at most {most}", ratio <= most)
