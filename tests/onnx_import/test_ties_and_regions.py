"""Nearest Resize where rounding decides, RoiAlign, and ONNX Runtime's own norms."""

import itertools

import numpy as np
import pytest
from onnx import helper

import quantkit
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from tests.onnx_import.models import agrees, build, converted, normal, ops, reference, saved

# At the first two LiteRT's op is a pixel short, and at the others ONNX Runtime is.
TIES = [(14, 46), (26, 22), (14, 2), (7, 39), (30, 9), (5, 1)]
COORDINATES = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def nearest(coordinates="asymmetric", rounding="floor"):
    mode = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    return f"Resize<{mode}>"


def like(*mode):
    """Resized to another input's size, as in a feature pyramid."""
    return build(
        f"""(float[1,2,H,W] x, float[1,2,A,B] z) => (float[1,2,A,B] y) {{
            s = Shape(z) r = {nearest(*mode)}(x, , , s) y = Add(r, z)
        }}"""
    )


def exact(old, new, coordinates, rounding):
    # Each quotient is of two integers, so a tie comes out as one.
    x = np.arange(new)
    half_pixel = ((2 * x + 1) * old - new) / (2 * new)
    position = {
        "asymmetric": x * old / new,
        "half_pixel": half_pixel,
        "pytorch_half_pixel": half_pixel * (new > 1),
        "align_corners": x * (old - 1) / max(new - 1, 1),
    }[coordinates]
    rounded = (
        np.floor(position),
        np.ceil(position),
        np.ceil(position - 0.5),
        np.floor(position + 0.5),
    )
    return rounded[ROUNDINGS.index(rounding)].clip(0, old - 1).tolist()


def pair(old, new, seed=0):
    return {"x": normal(1, 2, old, new, seed=seed), "z": normal(1, 2, new, old, seed=seed)}


@pytest.mark.parametrize(("old", "new"), TIES)
@pytest.mark.parametrize("mode", [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")])
def test_ties_at_fixed_sizes(mode, old, new):
    text = f"(float[1,2,{old},{new}] x) => (float[1,2,H,W] y) {{ y = {nearest(*mode)}(x, , , s) }}"
    agrees(build(text, s=[1, 2, new, old]))


@pytest.mark.parametrize("mode", list(itertools.product(COORDINATES, ROUNDINGS)))
def test_ties_at_sizes_known_only_at_run_time(mode):
    """Against the standard's exact values, from which ONNX Runtime too can be a pixel off."""
    session = LiteRTSession(export(converted(like(*mode))).to_bytes())
    for old, new in [*TIES, (16000, 48001)]:
        x = np.arange(old, dtype=np.float32)[:, None] + np.zeros((1, 2, 1, 1), np.float32)
        y = session.run("serving_default", {"x": x, "z": np.zeros((1, 2, new, 1), np.float32)})["y"]
        assert y[0, 0, :, 0].tolist() == exact(old, new, *mode)
    agrees(like(*mode), pair(5, 13))


@pytest.mark.parametrize(("scale", "corrected"), [(2, []), (3, []), (41, ["nearest Resize"])])
def test_a_fixed_ratio_keeps_the_builtin_op(scale, corrected):
    text = f"(float[1,2,H,W] x) => (float[1,2,A,B] y) {{ y = {nearest()}(x, , scales) }}"
    model = agrees(build(text, scales=[1.0, 1, scale, scale]), (1, 2, 5, 7), (1, 2, 3, 2))
    assert (ops(model)["RESIZE_NEAREST_NEIGHBOR"], model.corrected) == (1, corrected)


@pytest.mark.parametrize("coordinates", [*COORDINATES, "half_pixel_symmetric"])
def test_a_scale_that_leaves_a_remainder_at_run_time(coordinates):
    resize = nearest(coordinates, "round_prefer_floor")
    text = f"(float[1,2,H,W] x) => (float[1,2,A,B] y) {{ y = {resize}(x, , scales) }}"
    agrees(build(text, opset=19, scales=[1.0, 1, 0.5, 1.25]), (1, 2, 7, 9), (1, 2, 3, 6))


def test_doubling_with_aligned_corners_has_no_ties():
    resize = nearest("align_corners", "round_prefer_ceil")
    text = f"(float[1,2,H,W] x) => (float[1,2,A,B] y) {{ y = {resize}(x, , twice) }}"
    assert agrees(build(text, twice=[1.0, 1, 2, 2]), (1, 2, 14, 23)).corrected == []


def test_a_corrected_model_says_why_old_statistics_do_not_fit(tmp_path):
    stale = quantkit.Statistics("another fingerprint", 0, {}, frozenset(), {})
    with pytest.raises(quantkit.QuantkitError, match="imported this model's nearest Resize"):
        quantkit.quantize(saved(like(), tmp_path), stats=stale)


def test_positions_are_not_quantized(tmp_path):
    proto, feed = like("half_pixel", "round_prefer_ceil"), pair(14, 46)
    samples = [pair(8, 20, seed) for seed in range(16)]
    result = quantkit.quantize(saved(proto, tmp_path), samples, integer_only=True, effort="fast")
    found = LiteRTSession(result.to_bytes()).run("serving_default", feed)["y"]
    assert np.quantile(np.abs(found - reference(proto, feed)["y"]), 0.99) < 0.1


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("centres", ["half_pixel", "output_half_pixel"])
def test_roi_align(centres, mode, ratio):
    proto = build(
        f"""(float[N,3,H,W] x, float[R,4] boxes, int64[R] images) => (float[R,3,2,3] y) {{
            y = RoiAlign<coordinate_transformation_mode="{centres}", mode="{mode}",
                output_height=2, output_width=3, sampling_ratio={ratio}, spatial_scale=0.5>
                (x, boxes, images)
        }}"""
    )
    # Inside, over the edges, smaller than a pixel, and empty.
    boxes = np.float32([[1, 2, 15, 11], [-7, -5.2, 31, 25], [4, 4, 4.6, 4.9], [6, 6, 6, 6]])
    feed = {"x": normal(2, 3, 9, 11), "boxes": boxes, "images": np.int64([1, 0, 1, 0])}
    agrees(proto, feed, feed | {"boxes": boxes[:1], "images": np.int64([0])})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.1>(x, g) s = Neg(x)",
        "n = Sin(x) y, , , s = com.microsoft.SkipSimplifiedLayerNormalization(x, n, g, b)",
        "n = Sin(x) y, , , s = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, n, g, c, b)",
    ],
)
def test_norms_that_onnx_runtime_defines(nodes):
    text = f"(float[1,T,8] x) => (float[1,T,8] y, float[1,T,8] s) {{ {nodes} }}"
    proto = build(text, g=(8,), b=(8,), c=(8,))
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert "RSQRT" in ops(agrees(proto, (1, 3, 8)))
