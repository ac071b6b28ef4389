"""Why a layer loses accuracy, in a sentence or two."""

from quantkit.ir.names import joined_names
from quantkit.report.wording import listed, shortened
from quantkit.verifier import LayerError
from quantkit.verifier.layers.diagnosis import UNEVEN, Distribution, QuantizedRange

_NEGLIGIBLE_DB = 90
_MANY_FLUSHED = 0.2


def explanation(error: LayerError) -> str:
    """Empty for a layer that adds next to no error."""
    grid = error.distribution.grid if error.distribution else None
    if error.harmed_by and error.cause == "uneven input":
        source = _first_name(error.harmed_by)
        return f"Its weights lose precision because the channels of {source} are so uneven."
    if error.harmed_by:
        return f"It is lost in the range of {_first_name(error.harmed_by)}, which it shares."
    if error.imposes_on and grid:
        text = (
            f"{_range(grid)} is imposed on {listed(list(map(_first_name, error.imposes_on)))}, "
            f"whose far smaller values are rounded in steps of {grid.step:.3g}."
        )
    else:
        text = _own_cause(error) if min(error.added_db, error.effect_db) < _NEGLIGIBLE_DB else ""
    if error.strains:
        text += " Its uneven channels also cost the next layer's weights their precision."
    return text.strip()


def clipped_share(values: Distribution) -> str:
    if not values.clipped or not (grid := values.grid):
        return "none of its values"
    share = f"{values.clipped:.2%}" if values.clipped >= 5e-5 else "under 0.01%"
    # The fixed range of a TANH, LOGISTIC or SOFTMAX ends one step short of 1.
    slight = max(grid.low - values.low, values.high - grid.high) < 1.01 * grid.step
    return f"{share} of its values{', by one step at most' if slight else ''}"


def _own_cause(error: LayerError) -> str:
    values = error.distribution
    if error.cause == "weights":
        return "Its weights lose precision."
    if error.cause == "uneven input":
        return "Its weights lose precision, which a few very large input channels magnify."
    if values is None or values.grid is None or error.cause == "kernel":
        return "Its result differs from the float op's by more than the rounding of its output."
    if error.cause == "clipping" and not values.clipped:
        return f"{_range(values.grid)} clips values that inherited error pushes out of it."
    if error.cause == "clipping":
        return f"{_range(values.grid)} clips {clipped_share(values)}."
    return _rounding(values, values.grid)


def _rounding(values: Distribution, grid: QuantizedRange) -> str:
    text = f"Its values are rounded in steps of {grid.step:.3g}"
    if values.flushed < _MANY_FLUSHED:
        return f"{text}."
    text += f", which turns {values.flushed:.0%} of the non-zero ones to zero."
    if values.channel_spread >= UNEVEN:
        text += f" Its channels' ranges differ up to {float(f'{values.channel_spread:.2g}'):,.0f}x."
    return text


def _range(grid: QuantizedRange) -> str:
    return f"Its range, {grid.low:.3g} to {grid.high:.3g},"


def _first_name(name: str) -> str:
    return shortened(joined_names(name)[0])
