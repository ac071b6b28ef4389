"""Check the table of releases against their wheels.

    python calibration/runtimes.py PYTHON [PYTHON ...]

Each Python has numpy and one release of ai-edge-litert or tflite-runtime. Every op version is put
to it, every kernel case at each precision, and every conversion, with XNNPACK and without. Where
the table objects to a file, the one that --oldest-runtime writes is run too. Exits with 1 if a file
fails that the table lets through. Files that run though the table objects are only counted: a row
covers all of a release's patches, and may cover more shapes than fail.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantkit.data import Splits, open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import RuntimeFailure
from quantkit.execution.guest.program import Guest, GuestProgram
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.exporter.op_versions import RELEASES
from quantkit.exporter.releases.history import Release, first_to_load
from quantkit.exporter.releases.support import objections
from quantkit.ir import Array, Model, schema
from quantkit.ops import weight_tensor
from quantkit.planner import make_plan
from quantkit.precision import FLOAT, INT8, INT16X8, Precision
from quantkit.rewriter import rewrite
from quantkit.rewriter.reset import RESET
from quantkit.targets.cpu import TARGET as CPU
from quantkit.targets.older import OlderTarget
from quantkit.targets.target import Target
from quantkit.working.request import LayerRule, Request

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.formats.graphs import dense_model, pack, unpack
from tests.runtimes.cases import RELEASE_CASES
from tests.runtimes.conversions import Feeds, conversions
from tests.targets.cases import CASES, Case

KEY, SAMPLES = "serving_default", 3
# How far a release may be from ours: in steps of an integer result, or as a share of the peak.
STEPS, DYNAMIC_SHARE, SHARE = 2.5, 0.02, 1e-3


class CaseFile:
    """With what our own LiteRT makes of it."""

    def __init__(self, model: Model, feeds: Sequence[dict[str, Array]], share: float) -> None:
        self.content, self.feeds = export(model).to_bytes(), feeds
        self.unfit = {release for node in model.nodes() for release in objections(node)}
        ours = LiteRTSession(self.content)
        self._expected = joined([ours.run(KEY if feed else RESET, feed) for feed in feeds])
        parameters = (t.quantization for node in model.nodes() for t in node.outputs)
        step = max((float(each.scale.max()) for each in parameters if each), default=0)
        self._allowed = max(STEPS * step, share * np.abs(self._expected).max())

    def agrees_with(self, found: Array) -> bool:
        same_shape = found.shape == self._expected.shape
        return same_shape and bool(np.abs(found - self._expected).max() <= self._allowed)


@dataclass
class Trial:
    """One case at one precision."""

    case: Case
    precision: Precision
    per_tensor: bool
    # By the release that each is for, or None.
    written: dict[Release | None, CaseFile | None] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.case}, {self.precision.name}{', one scale' * self.per_tensor}"

    def file_for(self, release: Release | None) -> CaseFile | None:
        """None if it is refused."""
        if release not in self.written:
            try:
                target = OlderTarget.of(release, self.per_tensor) if release else CPU
                self.written[release] = self._write(target)
            except QuantkitError:
                if release is None:
                    raise
                self.written[release] = None
        return self.written[release]

    def _write(self, target: Target) -> CaseFile:
        target.check_precision(self.precision)
        model = self.case.model()
        data = open_dataset(self.case.feeds(SAMPLES), model)
        # Unless a rule says otherwise, a table keeps 8 bits, and a depthwise layer is not dynamic.
        spared = self.case.op in ("EMBEDDING_LOOKUP", "DEPTHWISE_CONV_2D")
        rules = {"y0": LayerRule("the check", self.precision)} if spared else {}
        request = Request(self.precision, target, rules, "fast", per_tensor=self.per_tensor)
        written = rewrite(make_plan(model, request, Splits.of(data), None))
        if isinstance(target, OlderTarget):
            target.finish_file(written)
        share = DYNAMIC_SHARE if self.precision.dynamic else SHARE
        return CaseFile(written, self.case.feeds(SAMPLES), share)


@dataclass
class ConversionTrial:
    """A model that is already quantized."""

    name: str
    model: Model
    feeds: Feeds

    def __str__(self) -> str:
        return self.name

    def file_for(self, release: Release | None) -> CaseFile | None:
        model = self.model.copy()
        try:
            if release:
                OlderTarget.of(release).finish_file(model)
        except QuantkitError:
            return None
        return CaseFile(model, self.feeds, SHARE)


def trials() -> Iterator[Trial | ConversionTrial]:
    yield from (ConversionTrial(*each) for each in conversions())
    for case in (*CASES, *RELEASE_CASES):
        node = next(case.model().nodes())
        has_weights = weight_tensor(node) is not None
        for precision in CPU.precisions if has_weights else (FLOAT, INT8, INT16X8):
            if CPU.refusal(node, precision) is None:
                yield Trial(case, precision, False)
                if has_weights and precision.weights.integer:
                    yield Trial(case, precision, True)


def joined(results: Sequence[dict[str, Array]]) -> Array:
    return np.concatenate([np.ravel(each[name]) for each in results for name in sorted(each)]) * 1.0


def failure(file: CaseFile, programs: Sequence[GuestProgram], path: Path) -> str | None:
    # A worker may still have the last file mapped.
    path.unlink(missing_ok=True)
    path.write_bytes(file.content)
    for program, mode in zip(programs, ("with", "without"), strict=True):
        try:
            program.load_file(path)
            found = joined([program.run(KEY if feed else RESET, feed) for feed in file.feeds])
        except RuntimeFailure as error:
            return f"{mode} XNNPACK: {error}"
        if not file.agrees_with(found):
            return f"{mode} XNNPACK: wrong values"
    return None


def unloadable_versions(program: GuestProgram, release: Release, path: Path) -> Iterator[str]:
    """An interpreter resolves a file's op codes even if no op uses them."""
    file = unpack(dense_model())
    file.subgraphs[0].operators = []
    file.subgraphs[0].outputs = file.subgraphs[0].inputs
    code = file.operatorCodes[0]
    for op, releases in RELEASES.items():
        for version in range(1, len(releases) + 1):
            # That version of BROADCAST_TO was withdrawn.
            if first_to_load(op, version) > release or (op, version) == ("BROADCAST_TO", 1):
                continue
            code.builtinCode, code.version = schema.OP_CODES[op], version
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            path.unlink(missing_ok=True)
            path.write_bytes(pack(file))
            try:
                program.load_file(path)
            except RuntimeFailure:
                yield f"version {version} of {op} does not load"


def check(guest: Guest, all_trials: Sequence[Trial | ConversionTrial], path: Path) -> list[str]:
    if (release := guest.release) is None:
        return ["it is older than every release in the table"]
    counts = Counter[str]()
    with GuestProgram(guest) as usual, GuestProgram(guest, xnnpack=False) as plain:
        missed = list(unloadable_versions(usual, release, path))
        for trial in all_trials:
            file = trial.file_for(None)
            assert file is not None
            failed = failure(file, (usual, plain), path)
            counts["run" if not failed else "fail"] += 1
            if release not in file.unfit:
                missed += [f"{trial}: {failed}"] if failed else []
                continue
            counts["run though the table objects"] += not failed
            if (other := trial.file_for(release)) is None:
                counts["refused"] += 1
            elif failed := failure(other, (usual, plain), path):
                missed.append(f"{trial}, written for {release.name}: {failed}")
            else:
                counts["written another way"] += 1
    tally = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
    print(f"{guest}: {tally}; the table misses {len(missed)}", flush=True)
    return missed


def main(pythons: Sequence[str]) -> int:
    guests, all_trials, status = [Guest.at(python) for python in pythons], list(trials()), 0
    with tempfile.TemporaryDirectory() as folder:
        for guest in guests:
            for line in check(guest, all_trials, Path(folder, "case.tflite")):
                print(f"  {line}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
    except QuantkitError as error:
        sys.exit(str(error))
