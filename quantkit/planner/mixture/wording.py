"""What the summary says of the default's choice."""

from collections import Counter

from quantkit.ops import WEIGHTS
from quantkit.planner.mixture.assay import Assayed

KEPT_INT8 = "No recipe was given, and quantkit kept int8, which is good on the tuning samples."


def choice_note(chosen: Assayed, int8: Assayed | None) -> str:
    """`int8` is None if it was not worth a trial."""
    layers = chosen.proposal.built().layers.values()
    counts = Counter(layer.precision.name for layer in layers if layer.op in WEIGHTS)
    mixture = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"
    if int8 is None:
        why = "int8 has ops that are slow on a CPU, and with those in float it would gain no speed"
    elif int8.is_good:
        why = "int8 is good only with float ops, and is then too large or gains no speed"
    elif int8.parts:
        why = f"int8 was not safely good on the tuning samples, at {int8.sqnr_db:.1f} dB"
    else:
        why = "int8 did not run"
    what = "the fastest good mixture"
    if not chosen.is_good:
        what = "the most accurate file, as none of 8-bit size was safely good"
    return (
        f"No recipe was given, and {why}. So quantkit chose {what}. Its weight layers: {mixture}. "
        "For an NPU, --integer-only gives int8 with no float op."
    )
