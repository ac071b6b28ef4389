"""Try a suggestion through `quantize` itself, so that its command gives the same figure."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from quantkit import progress
from quantkit.api.result import Result
from quantkit.api.run_options import RunOptions
from quantkit.errors import QuantkitError
from quantkit.files import needing_room, scratch_folder
from quantkit.planner.calibration import Calibration
from quantkit.report.invocation import Reached, Suggestion
from quantkit.report.report import arena_bytes
from quantkit.working.request import Budget

# In a retrial, the first run's calibration. Only figures are then wanted, and no advice.
retrying: ContextVar[Calibration | None] = ContextVar("retrying", default=None)


@dataclass(frozen=True)
class Retrial:
    # `quantize`, with the loaded model, the opened samples and the options that stay.
    quantize: Callable[..., Result]
    running: RunOptions
    output_type: str | None
    budget: Budget | None = None
    calibration: Calibration = field(default_factory=Calibration)

    def __call__(self, suggestion: Suggestion) -> Reached:
        progress.report("Trying a next step")
        token = retrying.set(self.calibration)
        try:
            with progress.listen(None):
                report = self._run(suggestion).report
        except (MemoryError, OSError) as error:
            # The result that the advice is for must not be lost with it.
            raise QuantkitError(str(error) or "out of memory") from error
        finally:
            retrying.reset(token)
        if self.budget:
            _check_limit("--max-size", report.size, self.budget.max_size)
            _check_limit("--max-arena", arena_bytes(report), self.budget.max_arena)
        return Reached(report.verdict, report.sqnr_db, report.size)

    def _run(self, suggestion: Suggestion) -> Result:
        with scratch_folder() as folder:
            recipe = suggestion.recipe
            if suggestion.recipe_text:
                with needing_room():
                    (folder / recipe).write_text(suggestion.recipe_text, "utf-8")
                recipe = str(folder / recipe)
            return self.quantize(
                recipe=recipe,
                effort="fast",
                output_type=suggestion.output_type or self.output_type,
                state_pairs=self.running.state_pairs,
                custom_op_libraries=self.running.custom_op_libraries,
            )


def _check_limit(option: str, size: int | None, limit: int | None) -> None:
    if size and limit and size > limit:
        raise QuantkitError(f"it takes {size:,} bytes, over {option}")
