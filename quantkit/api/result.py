"""A verified model, ready to save."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from quantkit.api.decoders.routing import refuse_bundle
from quantkit.api.delivery import Delivery
from quantkit.api.long_run import LongRun
from quantkit.api.mapped_files import MappedFiles
from quantkit.api.outputs import check_outputs
from quantkit.api.source import PathArgument
from quantkit.data import Sample
from quantkit.errors import QuantkitError
from quantkit.execution import Program, scratch_file
from quantkit.exporter import Exported
from quantkit.files import atomic_output
from quantkit.plan import Plan
from quantkit.planner.stored.plan_file import save_plan
from quantkit.report import Report
from quantkit.targets.c_self_test import choose_calls
from quantkit.targets.compiler import Compiled
from quantkit.verifier import Verification


@dataclass(frozen=True, eq=False, repr=False)
class Result(ABC):
    """What `quantize` returns. Nothing is written until `save`."""

    report: Report
    _exported: Exported

    @abstractmethod
    def save(
        self,
        path: PathArgument,
        *,
        report: PathArgument | None = None,
        c_source: PathArgument | None = None,
        plan: PathArgument | None = None,
    ) -> list[Path]:
        """Write the model and, if asked, the HTML report, C source and plan.

        Returns every path written, with the weights file and the NPU's file where there is one.
        No file is replaced until all have been written in full.
        """

    def to_bytes(self) -> bytes:
        """The .tflite file's content, as an interpreter's `model_content` takes it."""
        return self._exported.to_bytes()

    def __repr__(self) -> str:
        return self.report.to_text()


@dataclass(frozen=True, eq=False, repr=False)
class GraphResult(Result):
    """Of a model that was imported as a graph."""

    _plan: Plan
    _verification: Verification
    _npu: Compiled | None
    _delivery: Delivery
    # The model first.
    _inputs: Sequence[Path]
    _mapped: MappedFiles
    # What the C source's test calls are chosen from.
    _test_samples: Sequence[Sample]
    _long_run: LongRun

    def save(
        self,
        path: PathArgument,
        *,
        report: PathArgument | None = None,
        c_source: PathArgument | None = None,
        plan: PathArgument | None = None,
    ) -> list[Path]:
        path = Path(path)
        refuse_bundle(path, self._inputs[0])
        report, c_source, plan = (None if p is None else Path(p) for p in (report, c_source, plan))
        paths = self._delivery.paths(path, c_source, report, plan)
        check_outputs(paths, self._inputs)
        if plan:
            # A plan holds a digest of the float model.
            self._mapped.check_unchanged()
        texts = self._c_sources(c_source) if c_source else {}
        if report:
            texts[report] = self.report.to_html()
        with ExitStack() as outputs:
            for destination, text in texts.items():
                outputs.enter_context(atomic_output(destination)).write_text(text, "utf-8")
            if self._npu and (compiled := self._delivery.compiled_path(path)):
                outputs.enter_context(atomic_output(compiled)).write_bytes(self._npu.content)
            if plan:
                save_plan(self._plan, outputs.enter_context(atomic_output(plan)))
            self._exported.save(path)
        self._long_run.finish(paths)
        return list(paths)

    def _c_sources(self, path: Path) -> dict[Path, str]:
        npu, measured, target = self._npu, self._verification, self._delivery.target
        arena = npu.arena_bytes if npu else measured.arena_bytes
        if not self._test_samples or arena is None:
            raise QuantkitError("C source holds a test call, and none was run. Give --data.")
        with (
            Program(target.runtime) as program,
            scratch_file(self._exported, "quantized.tflite") as file,
        ):
            calls = choose_calls(program, file, measured.quantized_model, self._test_samples)
        assert target.c_source is not None
        return target.c_source.texts(path, npu.content if npu else self.to_bytes(), arena, calls)
