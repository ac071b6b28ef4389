"""The next thing to try, as a command or rules to paste."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantkit.escaping import path_word, shell_word
from quantkit.execution import LITERT
from quantkit.fidelity import Grade
from quantkit.ir import Model, Node
from quantkit.ops import OPS
from quantkit.planner.stored.recipes import recipe_text, rule_text
from quantkit.precision import PRECISIONS
from quantkit.report.layers import LayerRow
from quantkit.verifier import Verification
from quantkit.working.request import Request

_RECIPE_FILE = "recipe.toml"
_SMALLER = {
    "float": "fp16",
    "fp16": "dynamic-int8",
    "weights-int8": "dynamic-int4",
    "dynamic-int8": "dynamic-int4",
    "int16x8": "int8",
    "int8": "w4a8",
}
_WIDER_WEIGHTS = {
    name: precision.without_narrow_weights.name
    for name, precision in PRECISIONS.items()
    if precision.weights.narrow
}
# A few layers are worth rules of their own if they cause this much of the error.
_WORTH_RULES = 0.6
_MOST_RULES = 12


@dataclass(frozen=True)
class NextStep:
    text: str
    command: str | None = None
    # The recipe file that the command names or, with no command, rules to add to the user's.
    recipe_file: str | None = None


@dataclass(frozen=True)
class Invocation:
    """How the result was asked for. `request` is None for a file from elsewhere."""

    request: Request | None
    source: str | None
    data: str | None
    # Further words of the command line, which the next run needs too.
    options: Sequence[str] = ()
    # Raises if the float model's weights can no longer be read.
    check_source: Callable[[], None] = lambda: None

    def command(self, recipe: str | None, *extra: str, data: bool = True) -> str:
        words = ["quantkit", "quantize", path_word(self.source or "MODEL"), "-o", "retry.tflite"]
        words += ["--data", self.data or "SAMPLES"] if data else []
        words += ["--recipe", recipe] if recipe else []
        if request := self.request:
            words += ["--target", request.target.name] if request.target.name != "cpu" else []
            words += ["--integer-only"] if request.integer_only else []
        return " ".join(map(shell_word, [*words, *self.options, *extra]))


def next_step(
    verification: Verification,
    planned: Model,
    how: Invocation,
    recipe: str,
    worst: Sequence[LayerRow],
) -> NextStep:
    """`worst` holds the layers of the `planned` float model to blame, if they were looked for."""
    part = verification.worst
    if verification.synthetic or part is None:
        return NextStep("Give samples, so that fidelity is measured.", how.command(recipe))
    if part.grade == Grade.GOOD:
        return _when_good(verification, how, recipe)
    if how.request and how.request.effort == "fast":
        text = "Let quantkit try the methods that --effort fast skips."
        return NextStep(text, how.command(recipe, "--effort", "standard"))
    if sum(row.error.share for row in worst if row.error) >= _WORTH_RULES and (
        step := _widen(verification.float_model, planned, how, recipe, worst)
    ):
        return step
    if how.request is None:
        text = "Quantize it with quantkit, which picks ranges and rounding by output error."
        return NextStep(text, how.command(recipe))
    goal = max(20, math.ceil(min(p.sqnr_db or 0 for p in verification.fidelity)) + 6)
    return NextStep(
        "Set a budget, and quantkit widens the layers that it must to meet it.",
        how.command(recipe, "--min-sqnr", str(goal)),
    )


def _when_good(verification: Verification, how: Invocation, recipe: str) -> NextStep:
    text = "Nothing needs fixing. Check your own metric, and the latency on your device."
    on_cpu = how.request is not None and verification.runtime == LITERT
    if not on_cpu or recipe not in _SMALLER:
        return NextStep(text)
    return NextStep(f"{text} For a smaller file:", how.command(_SMALLER[recipe]))


def _widen(
    model: Model, planned: Model, how: Invocation, recipe: str, worst: Sequence[LayerRow]
) -> NextStep | None:
    request = how.request
    wide = "float" if request is None else request.wide.name
    chosen: dict[str, str] = {}
    for row in worst:
        assert row.error
        cause = row.error.cause
        if cause in ("weights", "uneven input") and row.precision in _WIDER_WEIGHTS:
            chosen.setdefault(row.name, _WIDER_WEIGHTS[row.precision])
        elif row.precision != wide:
            harmed = (*row.error.imposes_on, *row.error.strains)
            # A rounded tensor stays rounded until the ops that read it are widened too.
            readers = _readers(planned, row.name) if cause in ("rounding", "clipping") else []
            chosen |= dict.fromkeys([*harmed, row.name, *(node.name for node in readers)], wide)
    # Rules match the model as it was imported, where a fused layer is still several.
    for node in planned.nodes():
        if node.name in chosen:
            chosen |= {name: chosen[node.name] for name in node.sources if name not in chosen}
    imported = {node.name for node in model.nodes()}
    rules = [rule_text(name, to, imported) for name, to in chosen.items() if name in imported]
    if not 0 < len(rules) <= _MOST_RULES:
        return None
    text = "Give the worst layers more bits"
    if request and request.rules:
        return NextStep(f"{text}: add these rules to your recipe file.", None, "\n".join(rules))
    return NextStep(
        f"{text}, with a recipe file.",
        how.command(_RECIPE_FILE),
        f"# {_RECIPE_FILE}\n{recipe_text(recipe, rules)}",
    )


def _readers(model: Model, name: str) -> list[Node]:
    """The ops that read a tensor, and those that get it at the same scale through them."""
    found: list[Node] = []
    carriers = {name}
    for node in model.nodes():
        if node.op in OPS and any(tensor.name in carriers for tensor in node.operands):
            found.append(node)
            if OPS[node.op].same_scale:
                carriers.update(tensor.name for tensor in node.outputs)
    return found
