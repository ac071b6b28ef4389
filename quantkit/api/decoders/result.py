"""A verified decoder, ready to save as a .tflite or a .litertlm."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from quantkit.api.decoders.bundling import Bundling
from quantkit.api.decoders.options import output_paths
from quantkit.api.decoders.routing import is_bundle
from quantkit.api.long_run import LongRun
from quantkit.api.outputs import check_outputs
from quantkit.api.result import Result
from quantkit.api.source import PathArgument
from quantkit.errors import QuantkitError
from quantkit.files import atomic_output


@dataclass(frozen=True, eq=False, repr=False)
class DecoderResult(Result):
    _bundling: Bundling
    _inputs: Sequence[Path]
    _long_run: LongRun

    def save(
        self,
        path: PathArgument,
        *,
        report: PathArgument | None = None,
        c_source: PathArgument | None = None,
        plan: PathArgument | None = None,
    ) -> list[Path]:
        """The suffix says whether the model is a .litertlm."""
        path, page = Path(path), None if report is None else Path(report)
        paths = output_paths(path, page, c_source, plan)
        check_outputs(paths, self._inputs)
        with ExitStack() as outputs:
            if page:
                outputs.enter_context(atomic_output(page)).write_text(
                    self.report.to_html(), "utf-8"
                )
            if not is_bundle(path):
                self._exported.save(path)
            elif self._bundling.content is None:
                raise QuantkitError(f"Cannot write {path}. {self._bundling.obstacle}")
            else:
                outputs.enter_context(atomic_output(path)).write_bytes(self._bundling.content)
        self._long_run.finish(paths)
        return paths
