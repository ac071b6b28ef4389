"""Resize: TFLite's own op where that samples the same points, and otherwise gathers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quantkit.importer.onnx.ops.nearest import (
    indices_at_run_time,
    litert_indices,
    onnx_runtime_indices,
)
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import add, mul
from quantkit.importer.values.indexing import along, gather, sizes_in
from quantkit.importer.values.layout import arrange, layout_with
from quantkit.importer.values.scope import current, emit, vector
from quantkit.importer.values.sizes import Size, evaluate, unknowns
from quantkit.importer.values.value import (
    Layout,
    Unsupported,
    Value,
    check_foldable,
    known,
    static,
)
from quantkit.ir import Array

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Sizes to try a method on when the real ones are unknown.
_TRIALS = ((5, 13), (12, 7), (4, 8), (6, 9))
_TIE_TRIALS = (*range(1, 17), 255, 512)


@dataclass(frozen=True)
class _Axis:
    old: Size
    new: Size
    # As the node gives it; it need not equal new / old.
    scale: float | None = None

    def cases(self) -> Iterator[tuple[int, int, float]]:
        if isinstance(self.old, int) and isinstance(self.new, int):
            yield self.old, self.new, self.scale or self.new / self.old
            return
        for old, new in _TRIALS:
            if self.scale:
                numerator, denominator = self.scale.as_integer_ratio()
                # A size that is certain to scale to a whole number is tried only at such sizes.
                old *= denominator if self.new * denominator == self.old * numerator else 1
            yield old, int(old * self.scale) if self.scale else new, self.scale or new / old


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str = "floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def taps(self, old: int, new: int, scale: float) -> tuple[Array, Array]:
        """For each output position, the input positions that it reads and their weights."""
        centres = self._centres(old, new, scale)[:, None]
        if self.mode == "nearest":
            # Rounded first, so that a tie stays one although the scale is only a float32.
            indices = _ROUNDINGS[self.rounding](np.round(centres, 5))
            return np.clip(indices, 0, old - 1).astype(np.int32), np.ones_like(centres)
        stretch = min(scale, 1) if self.antialias else 1
        radius = int(np.ceil((1 if self.mode == "linear" else 2) / stretch))
        indices = np.floor(centres) + np.arange(1 - radius, radius + 1)
        weights = self._weights(np.abs(indices - centres) * stretch)
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < old)
        return np.clip(indices, 0, old - 1).astype(np.int32), weights / weights.sum(1)[:, None]

    def _centres(self, old: int, new: int, scale: float) -> Array:
        x, exact = np.arange(new, dtype=np.float64), old * scale
        match self.coordinates:
            case "asymmetric":
                return x / scale
            case "align_corners":
                return x * (old - 1) / (new - 1) if new > 1 else x
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "pytorch_half_pixel" if new == 1:
                return x
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / exact) + (x + 0.5) / scale - 0.5
        return (x + 0.5) / scale - 0.5

    def _weights(self, d: Array) -> Array:
        if self.mode == "linear":
            return np.maximum(1 - d, 0)
        near = ((self.cubic + 2) * d - (self.cubic + 3)) * d * d + 1
        return np.where(d <= 1, near, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * self.cubic, 0))

    def nearest(self, old: Size, new: Size, scale: float | None) -> Value:
        mode = self.coordinates, self.rounding
        if isinstance(old, int) and isinstance(new, int):
            return known(onnx_runtime_indices(old, new, scale or new / old, *mode))
        return indices_at_run_time(old, new, scale, *mode)

    def sample(self, old: int, new: int, scale: float) -> Array:
        indices, weights = self.taps(old, new, scale)
        return np.asarray((np.random.default_rng(0).normal(size=old)[indices] * weights).sum(1))


_NATIVE = [
    ("RESIZE_BILINEAR", {"half_pixel_centers": True}, _Method("linear", "half_pixel")),
    ("RESIZE_BILINEAR", {"align_corners": True}, _Method("linear", "align_corners")),
    ("RESIZE_BILINEAR", {}, _Method("linear", "asymmetric")),
    ("RESIZE_NEAREST_NEIGHBOR", {}, _Method("nearest", "asymmetric")),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        {"half_pixel_centers": True},
        _Method("nearest", "tf_half_pixel_for_nn"),
    ),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        {"align_corners": True},
        _Method("nearest", "align_corners", "round_prefer_ceil"),
    ),
]


@translates(
    "Resize",
    limits="constant scales; not `tf_crop_and_resize`; `cubic` and unusual `linear` modes need "
    "fixed sizes",
)
def _resize(call: OnnxCall) -> Value:
    call.ignore("extrapolation_value")
    method = _Method(
        call.choice("mode", "nearest", "linear", "cubic"),
        call.choice("coordinate_transformation_mode", *_COORDINATES),
        call.choice("nearest_mode", *_ROUNDINGS),
        call.attribute("cubic_coeff_a"),
        bool(call.attribute("antialias")),
        bool(call.attribute("exclude_outside")),
    )
    x = call[0]
    axes = {
        a: axis
        for a, axis in _axes(call).items()
        if axis.old != axis.new or axis.scale not in (None, 1)
    }
    for axis in axes.values():
        check_foldable([axis.new])
    if axes and (result := _native(x, axes, method)):
        return result
    for index, axis in axes.items():
        if method.mode == "nearest":
            x = gather(x, method.nearest(axis.old, axis.new, axis.scale), index)
            continue
        static([axis.old, axis.new], "for this kind of resize, the sizes")
        x = _interpolate(x, index, *method.taps(*next(axis.cases())))
    return x


def _axes(call: OnnxCall) -> dict[int, _Axis]:
    x, wanted = call[0], call.optional(3)
    axes = [x.axis(axis) for axis in call.attribute("axes", range(x.rank))]
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    old = [x.shape[axis] for axis in axes]
    if wanted is None or wanted.shape == (0,):
        scales = call.constant(2)
        return dict(zip(axes, map(_scaled, old, scales), strict=True))
    new = sizes_in(wanted)
    if policy == "stretch":
        return dict(zip(axes, map(_Axis, old, new), strict=True))
    fixed = static(old, "the input's size")
    ratios = np.divide(static(new, "input 'sizes'"), fixed)
    scale = float(ratios.min() if policy == "not_larger" else ratios.max())
    return {a: _Axis(n, int(n * scale + 0.5), scale) for a, n in zip(axes, fixed, strict=True)}


def _scaled(size: Size, scale: np.float32) -> _Axis:
    if isinstance(size, int):
        return _Axis(size, int(np.float32(size) * scale), float(scale))
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator > 1024:
        static([size], f"with a scale of {scale}, the input's size")
    return _Axis(size, size * numerator // denominator, float(scale))


def _native(x: Value, axes: dict[int, _Axis], method: _Method) -> Value | None:
    layout = _image_layout(x, list(axes))
    if layout is None or x.dtype != "float32":
        return None
    cases = [case for axis in axes.values() for case in axis.cases()]
    for op, options, native in _NATIVE:
        if all(
            np.allclose(method.sample(old, new, scale), native.sample(old, new, new / old), 0, 1e-5)
            for old, new, scale in cases
        ):
            if method.mode == "nearest" and not all(
                _ties_agree(axis, method, options) for axis in axes.values()
            ):
                current().shared.corrected.add("nearest Resize")
                continue
            shape = [axes[a].new if a in axes else size for a, size in enumerate(x.shape)]
            target = vector([1 if a is None else shape[a] for a in layout[1:3]])
            return emit(op, [arrange(x, layout), target], x.dtype, shape, layout, **options)
    return None


def _ties_agree(axis: _Axis, method: _Method, options: dict[str, bool]) -> bool:
    """Whether LiteRT's op rounds as ONNX Runtime does, at every size that the axis may have."""
    parts = [*unknowns(axis.old), *unknowns(axis.new)]
    for size in _TIE_TRIALS if parts else [1]:
        old, new = (evaluate(n, dict.fromkeys(parts, size)) or 0 for n in (axis.old, axis.new))
        if min(old, new) < 1:
            continue
        # Only a fixed ratio rounds alike at all sizes.
        if axis.old * new != axis.new * old:
            return False
        if np.any(method.nearest(old, new, axis.scale).data != litert_indices(old, new, **options)):
            return False
    return True


def _image_layout(x: Value, resized: Sequence[int]) -> Layout | None:
    """A 4-D layout with the resized axes in the middle: the value's own, if that is one."""
    own = layout_with(x, resized)
    for layout in (own, (0, 2, 3, 1), (0, 1, 2, 3), (0, None, 2, 1)):
        fits = layout is own or {*layout} - {None} == set(range(x.rank))
        if fits and len(layout) == 4 and set(resized) <= set(layout[1:3]):
            return layout
    return None


def _interpolate(x: Value, axis: int, indices: Array, weights: Array) -> Value:
    if x.dtype != "float32":
        raise Unsupported(f"interpolation of {x.dtype} is not supported")
    terms = [
        mul(gather(x, known(column), axis), along(known(weight, "float32"), axis, x.rank))
        for column, weight in zip(indices.T, weights.T, strict=True)
        if weight.any()
    ]
    return reduce(add, terms)
