"""Turn the limits that the user set into the planner's budget."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from quantkit.api.delivery import Delivery
from quantkit.api.metrics import Evaluation, Metric, Top1, as_score, halves_of
from quantkit.api.option_values import GOALS
from quantkit.api.run_options import RunOptions
from quantkit.errors import QuantkitError, check_choice, check_number
from quantkit.execution import Program
from quantkit.ir import Model
from quantkit.targets.target import Target
from quantkit.working.request import Budget

_SAME_DATA = (
    "The drop was searched and confirmed with one `evaluate` function, so on the same data. "
    "`eval_data` with a `metric` keeps them apart."
)


@dataclass
class BudgetOptions:
    min_sqnr: float | None
    max_drop: float | None
    eval_data: object
    metric: Metric | None
    evaluate: Callable[[Path], float] | None
    max_size: int | None
    max_arena: int | None
    optimize: str | None
    _top1: Top1 | None = field(default=None, init=False)

    @property
    def given(self) -> bool:
        limits = self.min_sqnr, self.max_drop, self.max_size, self.max_arena
        return any(limit is not None for limit in limits)

    def check(self, target: Target, has_data: bool) -> None:
        check_number("--min-sqnr", self.min_sqnr, -math.inf)
        check_number("--max-drop", self.max_drop, 0)
        check_number("--max-size", self.max_size, 1)
        check_number("--max-arena", self.max_arena, 1)
        if self.optimize is not None:
            check_choice("goal to optimize", self.optimize, GOALS)
        drop, scorers = self.max_drop is not None, (self.eval_data, self.metric, self.evaluate)
        eval_data, metric, evaluate = (scorer is not None for scorer in scorers)
        faults = {
            "--optimize picks among the plans that meet a budget. Add one, such as --min-sqnr.": (
                self.optimize is not None and not self.given
            ),
            "Give --min-sqnr or --max-drop, not both.": drop and self.min_sqnr is not None,
            "--eval-data and metrics serve only a budget on their drop. Add --max-drop.": (
                not drop and (eval_data or metric or evaluate)
            ),
            "`evaluate` scores a file by itself. Leave out `eval_data` and `metric`.": (
                evaluate and (eval_data or metric)
            ),
            "--max-drop needs labelled samples. Add --eval-data.": (
                drop and not (eval_data or evaluate)
            ),
            "`metric` and `evaluate` must be functions.": (
                not all(callable(function) for function in scorers[1:] if function is not None)
            ),
            "A budget on accuracy needs samples to search with. Add --data.": (
                (drop or self.min_sqnr is not None) and not has_data
            ),
            "--max-arena is TFLite Micro's memory. Add --target micro or ethos-u.": (
                self.max_arena is not None and not target.has_arena
            ),
        }
        for message, at_fault in faults.items():
            if at_fault:
                raise QuantkitError(message)

    @contextmanager
    def budget(
        self, model: Model, running: RunOptions, delivery: Delivery
    ) -> Iterator[Budget | None]:
        """Its metric and arena are measured in a worker that ends with the block."""
        if not self.given:
            yield None
            return
        program = Program(delivery.target.runtime)
        with closing(program):
            yield Budget(
                min_sqnr=self.min_sqnr,
                max_drop=self.max_drop,
                metric=self._metric(model, running, program),
                max_size=self.max_size and int(self.max_size),
                max_arena=self.max_arena and int(self.max_arena),
                arena=partial(_arena_bytes, program, delivery),
                optimize=self.optimize or "latency",
            )

    def check_size(self, size: int) -> None:
        """The search measures files without a reset signature or separate constants."""
        if self.max_size is not None and size > self.max_size:
            raise QuantkitError(
                f"The file as it would be written takes {size:,} bytes, over --max-size "
                f"{self.max_size:,}. Lower --max-size by the difference, or leave out "
                "--reset-signature and --constants."
            )

    def warnings(self) -> list[str]:
        return self._top1.warnings() if self._top1 else []

    def notes(self) -> list[str]:
        return [_SAME_DATA] if self.evaluate else []

    def _metric(
        self, model: Model, running: RunOptions, program: Program
    ) -> Callable[[Path, str], float] | None:
        if evaluate := self.evaluate:
            return lambda path, half: as_score(evaluate(path))
        if self.eval_data is None:
            return None
        whole = replace(running, options=replace(running.options, max_samples=None))
        samples = whole.open(self.eval_data, model)
        halves = halves_of(samples)
        metric: Metric | Top1 | None = self.metric
        if metric is None:
            metric = self._top1 = Top1.of(model, samples)
        return Evaluation(halves, program, model, metric)


def _arena_bytes(program: Program, delivery: Delivery, path: Path) -> int:
    if compiled := delivery.compile(path):
        return compiled.arena_bytes
    program.load_file(path)
    size = program.arena_bytes()
    assert size is not None
    return size
