"""Samples for a model with its normalization folded in.

Every reader gives what the source model takes, and that is turned back into pixels.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Model
from quantkit.ir.edges import BRIGHTEST, Normalization

Feed = dict[str, Array]
# Resampling overshoots a little, at a few pixels.
_TOLERATED_SHARE = 0.01
# Both models are measured on the clipped samples, so the verdict cannot see what clipping loses.
# These are shares of the values, and of their variance.
_MOST_CLIPPED, _MOST_LOST = 0.1, 0.01


def image_inputs(
    model: Model, normalization: Normalization, fed: Collection[str]
) -> dict[str, int]:
    """The channel axis of each input that `normalization` is for, by its tensor's name.

    Beside a colour image, an input of another form is a mask or a feature map.
    """
    specs = [
        Input(name, tensor.dtype, tensor.shape, tensor.name)
        for signature in model.signatures
        for name, tensor in signature.input_tensors().items()
        if name not in fed
    ]
    images = {spec: axes for spec in specs if spec.dtype == "float32" and (axes := spec.image_axes)}
    if not images:
        raise QuantkitError(
            "--fold-normalization needs a float image input, with 1, 3 or 4 channels and a batch "
            f"of 1 or of any size. The model takes {', '.join(map(str, specs)) or 'nothing'}. "
            "Leave the option out: an integer input takes pixels already."
        )
    forms = {spec: (axes.channels == 3, len(spec.shape or ())) for spec, axes in images.items()}
    images = {spec: axes for spec, axes in images.items() if forms[spec] == max(forms.values())}
    for spec in images:
        spec.check_channels(normalization.mean, normalization.std)
    return {spec.tensor: -3 if axes.channels_first else -1 for spec, axes in images.items()}


@dataclass(frozen=True)
class PixelInputs:
    normalization: Normalization
    # The channel axis of each, by signature and name.
    axes: Mapping[str, Mapping[str, int]]

    @classmethod
    def of(cls, model: Model) -> "PixelInputs | None":
        axes = {
            signature.key: {
                name: model.pixel_inputs[tensor.name]
                for name, tensor in signature.input_tensors().items()
                if tensor.name in model.pixel_inputs
            }
            for signature in model.signatures
        }
        return cls(model.edges.folded, axes) if model.edges.folded else None

    def restored(self, signature: str, feed: Feed) -> Feed:
        pixels = self._unbounded(signature, feed)
        return feed | {n: np.ascontiguousarray(x.clip(0, BRIGHTEST), np.float32) for n, x in pixels}

    def doubts(self, signature: str, feeds: Sequence[Feed]) -> Iterator[str]:
        """Of samples that no pixels would give. Those that clipping would spoil are refused."""
        for name in self.axes[signature]:
            given = np.concatenate([feed[name].ravel() for feed in feeds])
            parts = [dict(self._unbounded(signature, feed))[name].ravel() for feed in feeds]
            pixels = np.concatenate(parts)
            excess = np.maximum(np.abs(pixels - BRIGHTEST / 2) - (BRIGHTEST / 2 + 1), 0)
            outside = np.mean(excess > 0)
            problem = (
                f"The samples of input {name!r} run from {given.min():g} to {given.max():g}, and "
                f"with {self.normalization}, {outside:.0%} of those examined are no pixel's value"
            )
            remedy = "With --fold-normalization, arrays are still what the source model takes"
            if outside > 0.5 and given.min() >= 0 and given.max() > BRIGHTEST / 4:
                raise QuantkitError(f"{problem}. {remedy}: normalize them, or give image files.")
            if outside > _MOST_CLIPPED or np.mean(excess**2) > _MOST_LOST * pixels.var():
                raise QuantkitError(
                    f"{problem}, so the file could not take them. {remedy}: check that --preset, "
                    "or --mean and --std, are what the model was trained with."
                )
            if outside > _TOLERATED_SHARE:
                yield f"{problem}, so they were clipped. {remedy}: check them and the preset."

    def _unbounded(self, signature: str, feed: Feed) -> Iterator[tuple[str, Array]]:
        for name, axis in self.axes[signature].items():
            x = np.moveaxis(feed[name], axis, -1) * self.normalization.std + self.normalization.mean
            yield name, np.moveaxis(x[..., self.normalization.order(x.shape[-1])], -1, axis)
