"""The next thing to try. Below "good", a suggestion is run before it is printed."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT
from quantkit.exporter.releases.support import unfit_releases
from quantkit.fidelity import Grade
from quantkit.ir import Model, Node, Tensor
from quantkit.ops import OPS, work
from quantkit.planner.stored.recipes import recipe_text, rule_text
from quantkit.precision import PRECISIONS
from quantkit.report import wording
from quantkit.report.invocation import Invocation, Reached, Suggestion
from quantkit.report.layers import LayerRow
from quantkit.targets.older import OlderTarget
from quantkit.verifier import Verification

_GRADES = {str(grade): grade for grade in Grade}
_SMALLER = {
    "float": "fp16",
    "fp16": "dynamic-int8",
    "weights-int8": "dynamic-int4",
    "dynamic-int8": "dynamic-int4",
    "int16x8": "int8",
    "int8": "w4a8",
}
_WIDER = {
    "w2a8": ("w3a8", "w4a8", "int8"),
    "w3a8": ("w4a8", "int8"),
    "w4a8": ("int8", "int16x8"),
    "int8": ("int16x8", "dynamic-int8"),
    "int16x8": ("fp16", "float"),
    "dynamic-int4-per-channel": ("dynamic-int8", "fp16"),
    "dynamic-int4": ("dynamic-int8", "fp16"),
    "dynamic-int8": ("weights-int8", "fp16"),
    "weights-int8": ("fp16", "float"),
    "fp16": ("float",),
}
_WIDER_WEIGHTS = {
    name: precision.without_narrow_weights.name
    for name, precision in PRECISIONS.items()
    if precision.weights.narrow
}
# A few layers are worth rules of their own if they cause this much of the error.
_WORTH_RULES = 0.6
_MOST_RULES = 12
_MOST_TRIED = 5
# For a float model of more bytes than this, even a quick run takes minutes.
_LARGEST_TRIED = 1 << 30
# Multiply-accumulates of one call.
_SLOW_TO_TRY = 2e8
_RECIPE_LINE = re.compile(r"""^[ \t]*["']?recipe["']?[ \t]*=.*\n?""", re.MULTILINE)


@dataclass(frozen=True)
class NextStep:
    text: str
    command: str | None = None
    # The text of the recipe file that the command names, if it is a new one.
    recipe_file: str | None = None


NOTHING_WIDER = NextStep("There is no wider setting to try.")


def _rank(reached: Reached) -> Grade:
    """With too few samples for a grade, a file that has figures is at least not poor."""
    return _GRADES.get(reached.verdict, Grade.RUINED if reached.sqnr_db is None else Grade.FAIR)


@dataclass(frozen=True)
class Adviser:
    verification: Verification
    # The float model as it was planned, and what finds the layers of it that are to blame.
    planned: Model
    worst_layers: Callable[[], Sequence[LayerRow]]
    how: Invocation
    recipe: str
    verdict: str

    def next_step(self) -> NextStep:
        if self.verification.synthetic:
            text = "Give samples, so that fidelity is measured."
            return NextStep(text, self.how.command(self.recipe))
        if self.verdict not in _GRADES:
            return NextStep("Give more samples, or others, so that fidelity can be measured.")
        if _GRADES[self.verdict] == Grade.GOOD:
            return self._when_good()
        if step := self._for_the_guest():
            return step
        if step := self._more_effort():
            return step
        retry = self.how.retry if self.verification.float_size <= _LARGEST_TRIED else None
        suggestions = list(self._suggestions())[:_MOST_TRIED]
        step = self._best(suggestions, retry) if retry else self._untried(suggestions)
        return replace(step, text=" ".join(filter(None, [step.text, *self._remarks(step)])))

    @property
    def _is_slow_to_try(self) -> bool:
        return sum(map(work, self.verification.float_model.nodes())) >= _SLOW_TO_TRY

    def _more_effort(self) -> NextStep | None:
        """For a fair file from a quick run, where trials would take longer than a full search."""
        request = self.how.request
        hurried = request and request.effort == "fast" and not request.budget
        if not hurried or _GRADES[self.verdict] < Grade.FAIR or self._joined_output():
            return None
        if not self._is_slow_to_try:
            return None
        text = "Not tried: use --effort standard, whose methods may help with no more bits."
        return NextStep(
            text, self.how.command(self.how.recipe_file[0] if self.how.recipe_file else self.recipe)
        )

    def _for_the_guest(self) -> NextStep | None:
        """If the loss is that of another Python's runtime, and the table of releases knows why."""
        run, file = self.verification.guest_run, self.verification.quantized_model
        release = run.guest.release if run and run.falls_short else None
        if release is None or release not in unfit_releases(file):
            return None
        recipe = self.recipe
        if PRECISIONS[recipe] not in OlderTarget.of(release).precisions:
            recipe = _WIDER_WEIGHTS[recipe]
        chosen = self._suggestion(f"the forms that {release} runs", recipe)
        return self._step(
            f"Not tried: use {chosen.change}.", chosen, "--oldest-runtime", release.name
        )

    def _when_good(self) -> NextStep:
        text = "Nothing needs fixing. Check your own metric, and the latency on your device."
        smaller = PRECISIONS.get(_SMALLER.get(self.recipe, ""))
        on_cpu = self.how.request is not None and self.verification.runtime == LITERT
        if not on_cpu or smaller not in self.how.target.precisions:
            return NextStep(text)
        return NextStep(f"{text} For a smaller file (not tried):", self.how.command(smaller.name))

    def _best(
        self, suggestions: list[Suggestion], retry: Callable[[Suggestion], Reached]
    ) -> NextStep:
        """The first that is good, or else the best of those that raise the verdict."""
        helped: list[tuple[Suggestion, Reached]] = []
        failed = []
        for suggestion in suggestions:
            try:
                reached = retry(suggestion)
            except QuantkitError as error:
                failed.append(
                    f"{suggestion.change} (failed: {str(error).split('. ')[0].rstrip('.')})"
                )
                continue
            if _rank(reached) <= _GRADES[self.verdict]:
                failed.append(f"{suggestion.change} ({reached})")
                continue
            helped.append((suggestion, reached))
            if _GRADES.get(reached.verdict, Grade.GOOD) == Grade.GOOD:
                break
        if not helped:
            tried = f"Nothing that was tried helps. At --effort fast: {'; '.join(failed)}."
            return NextStep(tried) if failed else NOTHING_WIDER
        best, reached = max(helped, key=lambda x: (_rank(x[1]), x[1].sqnr_db or 0))
        size = wording.size_text(reached.size)
        return self._step(f"Use {best.change}. When tried, that gave {reached}, in {size}.", best)

    def _untried(self, suggestions: list[Suggestion]) -> NextStep:
        if not suggestions:
            return NOTHING_WIDER
        return self._step(f"Not tried: use {suggestions[0].change}.", suggestions[0])

    def _step(self, text: str, chosen: Suggestion, *flags: str) -> NextStep:
        command = self.how.command(
            chosen.recipe, *flags, "--effort", "fast", output_type=chosen.output_type
        )
        file = chosen.recipe_text and f"# {chosen.recipe}\n{chosen.recipe_text}"
        return NextStep(text, command, file)

    def _remarks(self, step: NextStep) -> Iterator[str]:
        """What may help too, and is too dear to try or not quantkit's to change."""
        request, joined = self.how.request, self._joined_output()
        if joined:
            yield (
                f"The parts of the integer output {wording.shortened(joined)} share one scale, "
                "which no rule can change. --split-outputs would give each its own (not tried)."
            )
        if self.verification.held_out is False:
            yield "There were too few samples to hold some out: give more."
        if joined or request is None:
            return
        if request.effort == "fast":
            yield "Not tried: --effort standard, whose methods may help with no more bits."
        elif not step.command and not request.budget:
            lowest = min(part.sqnr_db or 0 for part in self.verification.fidelity)
            goal = max(20, math.ceil(lowest) + 6)
            yield f"Not tried: a search for a budget, such as --min-sqnr {goal}."

    def _joined_output(self) -> str | None:
        """An integer output that holds both a part that is good and one that is not."""
        for signature in self.verification.quantized_model.signatures:
            parts = [part for part in self.verification.fidelity if part.signature == signature.key]
            for name, tensor in signature.output_tensors().items():
                good = {p.grade == Grade.GOOD for p in parts if p.label.startswith(f"{name}[")}
                if _is_quantized(tensor) and len(good) > 1:
                    return name
        return None

    def _suggestions(self) -> Iterator[Suggestion]:
        """From the smallest change to the largest."""
        recipe, outputs = self.recipe, self._wider_outputs()
        if self.how.request is None:
            # A file whose types name no recipe, such as a uint8 one, looks like "float".
            recipe = "int8" if recipe == "float" else recipe
            yield self._suggestion(f"quantkit's own {recipe}", recipe)
        changes = []
        if rules := self._rules():
            changes.append(self._suggestion("more bits for the worst layers", recipe, rules))
        elif outputs:
            yield replace(self._suggestion(f"{outputs} outputs", recipe), output_type=outputs)
        changes += [self._suggestion(f"the recipe {name}", name) for name in self._wider(recipe)]
        for each in changes:
            # Wider layers cannot part what an output joins again.
            if not (outputs and self._joined_output()):
                yield each
            if outputs:
                yield replace(
                    each, change=f"{each.change}, with {outputs} outputs", output_type=outputs
                )

    def _suggestion(self, change: str, recipe: str, rules: Sequence[str] = ()) -> Suggestion:
        """Whatever the user's recipe file says is kept, in a file of another name."""
        if self.how.recipe_file is None:
            text = recipe_text(recipe, rules) if rules else None
            return Suggestion(change, "recipe.toml" if rules else recipe, text)
        path, text = self.how.recipe_file
        if recipe == self.recipe and not rules:
            return Suggestion(change, path)
        kept = _RECIPE_LINE.sub("", text.expandtabs(4)).rstrip()
        text = "\n".join([f'recipe = "{recipe}"\n{kept}\n', *rules])
        return Suggestion(change, f"{PurePath(path).stem}-retry.toml", text)

    def _wider(self, recipe: str) -> list[str]:
        signatures = self.verification.quantized_model.signatures
        ends = (tensor for s in signatures for tensor in (*s.graph.inputs, *s.graph.outputs))
        needs_integers = self.how.integer_only or any(map(_is_quantized, ends))
        # There it takes dozens of times as long as float, in the trial and in the app.
        slow_in_int16 = self.how.target.name == "cpu" and self._is_slow_to_try
        return [
            name
            for name in _WIDER.get(recipe, ())
            if PRECISIONS[name] in self.how.target.precisions
            and (PRECISIONS[name].static or not needs_integers)
            and (needs_integers or name != "int16x8" or not slow_in_int16)
        ]

    def _wider_outputs(self) -> str | None:
        signatures = self.verification.quantized_model.signatures
        types = {t.dtype for s in signatures for t in s.graph.outputs if _is_quantized(t)}
        if not self.how.integer_only and self.how.target.default_io == "float32":
            return "float" if types else None
        return "int16" if types - {"int16"} else None

    def _rules(self) -> list[str]:
        """For the worst layers, if they are few and cause most of the error."""
        worst, request = self.worst_layers(), self.how.request
        if sum(row.error.share for row in worst if row.error) < _WORTH_RULES:
            return []
        wide = (request or self.how.target).wide.name
        chosen: dict[str, str] = {}
        for row in worst:
            assert row.error
            cause = row.error.cause
            if cause in ("weights", "uneven input") and row.precision in _WIDER_WEIGHTS:
                chosen.setdefault(row.name, _WIDER_WEIGHTS[row.precision])
            elif row.precision != wide:
                harmed = (*row.error.imposes_on, *row.error.strains)
                # A rounded tensor stays rounded until the ops that read it are widened too.
                rounded = cause in ("rounding", "clipping")
                readers = _readers(self.planned, row.name) if rounded else []
                chosen |= dict.fromkeys([*harmed, row.name, *(node.name for node in readers)], wide)
        # Rules match the model as it was imported, where a fused layer is still several.
        for node in self.planned.nodes():
            if node.name in chosen:
                chosen |= {name: chosen[node.name] for name in node.sources if name not in chosen}
        imported = {node.name for node in self.verification.float_model.nodes()}
        rules = [rule_text(name, to, imported) for name, to in chosen.items() if name in imported]
        return rules if len(rules) <= _MOST_RULES else []


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.is_float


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
