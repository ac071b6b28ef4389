"""Why a budget search left a layer in its precision, in a sentence or two."""

from quantkit.plan import FOR_THE_BUDGET, Layer, Weighing
from quantkit.report.wording import counted, size_text


def rationale(layer: Layer) -> str:
    """Empty if the search had no say."""
    other_reason = "" if layer.reason == FOR_THE_BUDGET else layer.reason
    if layer.follows_neighbours and not other_reason:
        return "It has no weights, and follows the precision of the layers around it."
    if not (weighing := layer.weighing):
        return ""
    sentences = [other_reason and f"{layer.precision.name}: {other_reason}.", _noise(weighing)]
    if weighing.alternative != layer.precision:
        sentences.append(_price(layer.precision.name, weighing))
    return " ".join(filter(None, sentences))


def _noise(weighing: Weighing) -> str:
    others = weighing.layer_count - 1
    subject = f"With {counted(others, 'other layer')} that moved as one, it" if others else "It"
    if weighing.noise_share is None:
        return f"{subject} was not measured for noise."
    share = _percent(weighing.noise_share)
    return f"{subject} makes {share} of the noise when all layers are {weighing.noisy.name}."


def _price(precision: str, weighing: Weighing) -> str:
    sign = -1 if weighing.moved else 1
    changes = [
        (sign * weighing.extra_bytes, size_text(abs(weighing.extra_bytes))),
        (sign * weighing.extra_latency, f"{_percent(abs(weighing.extra_latency))} of the latency"),
    ]
    costs = " and ".join(text for change, text in changes if change > 0)
    saves = " and ".join(text for change, text in changes if change < 0)
    ending = "s" if weighing.moved else ""
    effects = [costs and f"cost{ending} {costs}", saves and f"save{ending} {saves}"]
    effect = ", and ".join(filter(None, effects)) or f"cost{ending} the same"
    other = weighing.alternative.name
    return (
        f"Against {other}, {precision} {effect}." if weighing.moved else f"{other} would {effect}."
    )


def _percent(share: float) -> str:
    if share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
