"""Forms of ops that real exporters write and the backend tests leave out."""

import itertools

import numpy as np
import pytest

from tests.onnx_import.models import agrees, build, normal, ops

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    ("linear", "floor"),
    ("cubic", "floor"),
    ("nearest", "floor"),
    ("nearest", "round_prefer_floor"),
]


@pytest.mark.parametrize(("coordinates", "mode"), list(itertools.product(COORDINATES, MODES)))
@pytest.mark.parametrize("target", [", twice", ", odd", ", , sizes"])
def test_resize(coordinates, mode, target):
    attributes = f'coordinate_transformation_mode="{coordinates}", mode="{mode[0]}"'
    proto = build(
        f"""(float[1,2,5,7] x) => (float[1,2,H,W] y) {{
            y = Resize<{attributes}, nearest_mode="{mode[1]}">(x, {target})
        }}""",
        twice=[1.0, 1, 2, 2], odd=[1.0, 1, 0.7, 1.3], sizes=[1, 2, 8, 4],
    )  # fmt: skip
    model = agrees(proto, nhwc=True)
    if mode[0] == "linear" and "odd" not in target:
        assert ops(model) == {"RESIZE_BILINEAR": 1}


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("bqc,bchw->bqhw", (2, 3, 4), (2, 4, 5, 6)),
        ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("i,j->ji", (3,), (4,)),
        ("ij,kj->", (3, 4), (2, 4)),
    ],
)
def test_einsum(equation, left, right):
    text = f"""(float{list(left)} x, float{list(right)} w) => (float[] y) {{
        y = Einsum<equation="{equation}">(x, w)
    }}"""
    agrees(build(text), {"x": normal(*left), "w": normal(*right, seed=1)})


def test_einsum_with_constant_weights_is_a_dense_layer():
    text = '(float[B,S,4] x) => (float[B,S,2,3] y) { y = Einsum<equation="abc,cde->abde">(x, w) }'
    assert ops(agrees(build(text, w=(4, 2, 3)), (2, 5, 4)))["FULLY_CONNECTED"] == 1


@pytest.mark.parametrize("ceil", [0, 1])
@pytest.mark.parametrize("with_padding", [0, 1])
@pytest.mark.parametrize("size", [7, 8])
def test_average_pool_counts_what_onnx_counts(size, with_padding, ceil):
    attributes = f"ceil_mode={ceil}, count_include_pad={with_padding}, pads=[1,1,1,1]"
    text = f"""(float[1,2,{size},{size}] x) => (float[] y) {{
        y = AveragePool<kernel_shape=[3,3], strides=[2,2], {attributes}>(x)
    }}"""
    agrees(build(text, opset=19))


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ([1, 2, 4, 5, 6], "y = Conv<pads=[1,0,1,1,0,1], strides=[1,2,1]>(x, cube)"),
        ([1, 8, 4, 4], "y = ConvTranspose<group=8, strides=[2,2], pads=[1,1,1,1]>(x, each)"),
        ([2, 400, 1], "y = STFT(x, hop, window)"),
        ([3, 40], "v, i = TopK<largest=0>(x, k) y = GatherElements<axis=1>(x, i)"),
        ([3, 40], "e = Erf(x) y = Softplus(e)"),
        ([4, 3], "y = ScatterND(x, rows, updates)"),
        ([4, 3], "y = MatMul(left, x)"),
        ([4, 3], "a = Acos(half) y = Mul(x, a)"),
        ([4, 3], "d = Det(square) y = Mul(x, d)"),
        ([2, 2, 3, 2, 2, 4], "y = Slice(x, k, hops, k)"),
    ],
)
def test_op(shape, body):
    proto = build(
        f"(float{shape} x) => (float[] y) {{ {body} }}",
        cube=(3, 2, 3, 2, 3), each=(8, 1, 4, 4), hop=16, window=(64,), k=[2], hops=[16], half=0.5,
        rows=[[2], [-4]], updates=(2, 3), left=(5, 4), square=(3, 3),
    )  # fmt: skip
    agrees(proto)


def test_softmax_before_opset_13_spans_the_trailing_axes():
    agrees(build("(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }", opset=11))


def test_an_opset_before_11_is_converted():
    text = """(float[1,2,4,4] x) => (float[] y) {
        c = Clip<min=0.0, max=6.0>(x) p = Pad<pads=[0,0,1,1,0,0,1,1]>(c) y = Upsample(p, scales)
    }"""
    agrees(build(text, opset=9, scales=[1.0, 1, 2, 2]))


def test_outputs_may_repeat_an_input_a_constant_or_each_other():
    text = """(float[N,2] x) => (float[N,2] same, float[2] fixed, float[N,2] a, float[N,2] b) {
        same = Identity(x) fixed = Neg(c) a = Relu(x) b = Identity(a)
    }"""
    model = agrees(build(text, c=(2,)), (3, 2))
    assert [tensor.name for tensor in model.graphs[0].outputs] == ["same", "fixed", "a", "b"]


def test_a_byte_image_is_cast_in_the_graph():
    text = """(uint8[1,4,4,3] x) => (float[] y) {
        t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) y = Conv(f, w)
    }"""
    image = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3) * 5
    assert agrees(build(text, w=(2, 3, 1, 1)), {"x": image}).graphs[0].inputs[0].dtype == "uint8"
