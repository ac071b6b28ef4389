"""The next thing to try. A decoder's run takes minutes, so nothing is tried first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantkit.escaping import path_word, shell_word
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16
from quantkit.report.advice import NOTHING_WIDER, NextStep
from quantkit.report.wording import NOT_MEASURED

_WIDER = {DYNAMIC_INT8.name: FP16.name, FP16.name: FLOAT.name}
_SMALLER = {wider: narrower for narrower, wider in _WIDER.items()}
_SMALLER[DYNAMIC_INT8.name] = DYNAMIC_INT4.name
# At 4 bits, this much more room lets the layers that suffer most take 8.
_MORE_ROOM = 1.2


@dataclass(frozen=True)
class DecoderInvocation:
    """How the result was asked for."""

    source: str
    # None if there were no samples, and no paths if they came from memory.
    data: Sequence[str] | None
    tokenizer: str | None
    recipe: str
    effort: str
    context: int
    max_size: int | None
    bundled: bool

    def command(self) -> str:
        output = "retry.litertlm" if self.bundled else "retry.tflite"
        words = ["quantkit", "quantize", path_word(self.source), "-o", output]
        words += [word for path in self.data or ["TEXT.txt"] for word in ("--data", path)]
        words += ["--tokenizer", self.tokenizer] if self.tokenizer else []
        words += ["--recipe", self.recipe, "--context", str(self.context)]
        words += ["--effort", self.effort] if self.effort != "standard" else []
        words += ["--max-size", str(self.max_size)] if self.max_size else []
        return " ".join(map(shell_word, words))


def next_step(how: DecoderInvocation, verdict: str, size: int) -> NextStep:
    if how.data is None:
        text = "Give some pages of text, so that weights are fitted and fidelity is measured."
        return NextStep(text, how.command())
    if verdict == NOT_MEASURED:
        return NextStep("Give more text, so that fidelity can be measured.")
    if verdict == "good":
        text = "Nothing needs fixing. Check your own tasks, and the speed on your device."
        if how.max_size or how.recipe not in _SMALLER:
            return NextStep(text)
        smaller = replace(how, recipe=_SMALLER[how.recipe])
        return NextStep(f"{text} For a smaller file (not tried):", smaller.command())
    change, wider = _better(how, verdict, size)
    if wider is None:
        return NOTHING_WIDER
    return NextStep(f"Not tried: use {change}.", wider.command())


def _better(
    how: DecoderInvocation, verdict: str, size: int
) -> tuple[str, DecoderInvocation | None]:
    if how.recipe != DYNAMIC_INT4.name and not how.max_size:
        wider = _WIDER.get(how.recipe)
        return str(wider), replace(how, recipe=wider) if wider else None
    if how.effort == "fast":
        change = "--effort standard, whose methods may help with no more bits"
        return change, replace(how, effort="standard")
    room = round(_MORE_ROOM * size)
    if verdict == "fair" and room > (how.max_size or 0):
        change = "a larger size, which gives 8 bits to the layers that need them most"
        return change, replace(how, recipe=DYNAMIC_INT8.name, max_size=room)
    unlimited = replace(how, recipe=DYNAMIC_INT8.name, max_size=None)
    return f"{DYNAMIC_INT8.name} for every layer", unlimited
