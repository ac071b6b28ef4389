"""How quantkit copes with many samples, layers or workers, a large model and false sizes."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import dask.config
import numpy as np
from distributed import LocalCluster
from PIL import Image
from processes import THREADS, Command, job, measure, quantkit
from speed import calibrate_command, quantize_command, timed
from table import Figure
from workbench import Workbench

from quantkit import Statistics
from quantkit.execution.cluster import WORKER_SETTINGS

_NETWORK, _SHARED = "EfficientNet-Lite0", "ResNet-18"
_CAP_GIB = 2
_MOST_SECONDS_TO_REFUSE = 5
# Float results differ only by the order of additions.
_LEAST_FLOAT_DB = 80
_WIDE_SECONDS, _WIDE_BYTES = 10, 1 << 30


def more_samples(bench: Workbench) -> Iterator[Figure]:
    count = bench.size.samples
    for verb, command in (("calibrate", calibrate_command), ("quantize", quantize_command)):
        measure(command(bench, _NETWORK, count))  # Fills the caches of files and bytecode.
        few, many = (
            measure(command(bench, _NETWORK, n), watch_memory=True) for n in (count, 10 * count)
        )
        what = f"{_NETWORK}: `{verb}` on {10 * count:,} samples"
        yield timed(f"{what}, time", many.seconds, f"{count} samples", few.seconds, 11)
        low, high = (max(memory.resident for memory in run.memory) for run in (few, many))
        beside, ratio = f"{count} samples: {_mib(low)}", high / low
        yield Figure(
            f"{what}, peak memory", _mib(high), beside, f"{ratio:.2f}", "at most 1.2", ratio <= 1.2
        )


def dense_layers(bench: Workbench) -> Iterator[Figure]:
    depth, width = bench.size.depth, bench.size.width
    shallow, deep = (measure(_dense_command(bench, f"deep:{n}")) for n in (depth, 10 * depth))
    what = f"The default on {10 * depth} dense layers"
    yield timed(what, deep.seconds, f"{depth} layers", shallow.seconds, 12)
    wide = measure(_dense_command(bench, f"wide:{width}"), watch_memory=True)
    peak = max(memory.resident for memory in wide.memory)
    yield Figure(
        f"The default on one dense layer of {width:,} inputs",
        f"{wide.seconds:.1f} s, {_mib(peak)}",
        "",
        "",
        f"{_WIDE_SECONDS} s, {_mib(_WIDE_BYTES)}",
        wide.seconds <= _WIDE_SECONDS and peak <= _WIDE_BYTES,
    )


def _dense_command(bench: Workbench, shape: str) -> Command:
    model, samples = bench.scratch / "dense.tflite", bench.scratch / "dense.npz"
    measure(job("build_dense.py", shape, bench.size.samples, model, samples))
    return quantkit("quantize", model, "--data", samples, "-o", bench.scratch / "out.tflite")


def workers(bench: Workbench) -> Iterator[Figure]:
    alone = measure(calibrate_command(bench, _NETWORK, bench.size.samples, "alone")).seconds
    command = calibrate_command(bench, _NETWORK, bench.size.samples, "shared")
    shared = measure([*command, "--workers", THREADS]).seconds
    equal = Statistics.load(bench.scratch / "alone") == Statistics.load(bench.scratch / "shared")
    what = f"{_NETWORK}: `calibrate --workers {THREADS}`"
    beside = f"one process: {alone:.1f} s"
    yield Figure(
        what, f"{shared:.1f} s", beside, f"{shared / alone:.2f}", "equal statistics", equal
    )
    model, samples = bench.network(_SHARED) / "float.tflite", bench.samples(_SHARED)
    command = quantkit("quantize", model, "--data", samples, "--recipe", "w4a8")
    files = [bench.scratch / f"{count}-workers.tflite" for count in (1, 2)]
    # `--workers 1` would give its one worker both cores.
    with (
        dask.config.set(WORKER_SETTINGS),
        LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster,
    ):
        one = measure([*command, "-o", files[0], "--scheduler", cluster.scheduler_address]).seconds
    two = measure([*command, "-o", files[1], "--workers", 2]).seconds
    what, same = (
        f"{_SHARED}: `w4a8` with `--workers 2`",
        files[0].read_bytes() == files[1].read_bytes(),
    )
    yield timed(what, two, "one worker", one, 0.65)
    yield Figure(
        f"{what}, the file", "the same" if same else "another", "", "", "the same bytes", same
    )


def large_model(bench: Workbench) -> Iterator[Figure]:
    model, call, output = (
        bench.scratch / name for name in ("large.tflite", "call.npz", "out.tflite")
    )
    measure(job("build_large.py", bench.size.large_layers, bench.size.large_width, model, call))
    size = model.stat().st_size
    name, beside = f"{size / 2**30:.2g} GiB model", f"its size: {_mib(size)}"
    for recipe in ("dynamic-int8", "dynamic-int4"):
        run = measure(job("quantize_in_stages.py", model, recipe, output), watch_memory=True)
        start, end = map(float, run.stdout.split())
        quantizing = max(m.anonymous for m in run.memory if not start <= m.time <= end)
        verifying = max(m.anonymous for m in run.memory if start <= m.time <= end)
        what = f"{name}, `{recipe}`: anonymous memory of"
        ours = f"{_mib(quantizing)}, {run.seconds - (end - start):.0f} s"
        yield Figure(
            f"{what} quantizing",
            ours,
            beside,
            f"{quantizing / size:.2f}",
            "below 1",
            quantizing < size,
        )
        ours = f"{_mib(verifying)}, {end - start:.0f} s"
        ratio = verifying / size
        yield Figure(f"{what} verifying", ours, beside, f"{ratio:.2f}", "at most 1.1", ratio <= 1.1)
    measure(
        quantkit("quantize", model, "--recipe", "float", "--constants", "appended", "-o", output)
    )
    sqnr = float(measure(job("check_large.py", output, call)).stdout)
    what, goal = f"{name}, `float` with appended constants, on LiteRT", f"{_LEAST_FLOAT_DB} dB"
    yield Figure(what, f"{sqnr:.0f} dB SQNR", "numpy", "", goal, sqnr >= _LEAST_FLOAT_DB)
    model.unlink()
    output.unlink()


def false_sizes(bench: Workbench) -> Iterator[Figure]:
    model = bench.network(_NETWORK) / "float.tflite"
    cut = bench.scratch / "cut.tflite"
    cut.write_bytes(model.read_bytes()[: model.stat().st_size // 2])
    archive, image = _false_archive(bench.scratch), _false_image(bench.scratch)
    cases = {
        "Half of a `.tflite`": (cut, cut, bench.samples(_NETWORK, 1)),
        "A `.npz` that claims 600 GB": (archive, model, archive),
        "A PNG that claims 3.6 gigapixels": (image, model, image),
    }
    capped = "sh", "-c", f'ulimit -d {_CAP_GIB << 20} && exec "$@"', "sh"
    for what, (culprit, source, data) in cases.items():
        command = quantkit("calibrate", source, "--data", data, "-o", bench.scratch / "refused")
        run = measure([*capped, *command], status=1)
        clear = culprit.name in run.stderr and "Traceback" not in run.stderr
        met = clear and run.seconds < _MOST_SECONDS_TO_REFUSE
        what = f"{what}: refused by name, under a cap of {_CAP_GIB} GiB"
        yield Figure(
            what, f"{run.seconds:.1f} s", "", "", f"below {_MOST_SECONDS_TO_REFUSE} s", met
        )


def _false_archive(folder: Path) -> Path:
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 224, 224, 3)}
    with (
        zipfile.ZipFile(folder / "false.npz", "w") as archive,
        archive.open("image.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
    return folder / "false.npz"


def _false_image(folder: Path) -> Path:
    path = folder / "false.png"
    Image.new("RGB", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    # The first chunk holds the width and height, and ends with its checksum.
    struct.pack_into(">II", content, 16, 60_000, 60_000)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
