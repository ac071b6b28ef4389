"""What the quantizer is handed: fused ops, no needless transposes, and the source's names."""

import math

import numpy as np
import pytest

from quantkit.planner.stored.selection import named
from tests.onnx_import.models import agrees, build, converted, normal, ops


def test_a_mobile_network_is_only_its_layers():
    proto = build(
        """(float[N,3,16,16] x) => (float[N,5] y) {
            padded = Pad(x, pads)
            stem = Conv<strides=[2,2]>(padded, w1)
            norm = BatchNormalization(stem, gamma, beta, mean, variance)
            act = Clip(norm, zero, six)
            depthwise = Conv<group=8, pads=[1,1,1,1]>(act, w2, beta)
            residual = Add(depthwise, act)
            relu = Relu(residual)
            pooled = GlobalAveragePool(relu)
            shape = Shape(x)
            batch = Slice(shape, first, second)
            target = Concat<axis=0>(batch, rest)
            flat = Reshape(pooled, target)
            y = Gemm<transB=1>(flat, w3, b3)
        }""",
        pads=[0, 0, 0, 0, 0, 0, 1, 1], w1=(8, 3, 3, 3), w2=(8, 1, 3, 3), w3=(5, 8), b3=(5,),
        gamma=(8,), beta=(8,), mean=(8,), variance=np.linspace(0.5, 2, 8), zero=0.0, six=6.0,
        first=[0], second=[1], rest=[-1],
    )  # fmt: skip
    model = agrees(proto, (1, 3, 16, 16), (3, 3, 16, 16), nhwc=True)
    assert [(n.op, n.activation, n.options.get("padding")) for n in model.nodes()] == [
        ("CONV_2D", "RELU6", "SAME"),
        ("DEPTHWISE_CONV_2D", "NONE", "SAME"),
        ("ADD", "RELU", None),
        ("MEAN", "NONE", None),
        ("FULLY_CONNECTED", "NONE", None),
    ]
    assert model.graphs[0].inputs[0].shape == (-1, 16, 16, 3)
    for layer, op in [("stem", "CONV_2D"), ("norm", "CONV_2D"), ("net/y", "FULLY_CONNECTED")]:
        assert [node.op for node in named(model.nodes(), [layer])] == [op]
    assert ops(agrees(proto, (2, 3, 16, 16)))["TRANSPOSE"] == 1


BETWEEN_CONVOLUTIONS = {
    "concat and split": "c = Concat<axis=1>(a, a) b, unused = Split<axis=1>(c)",
    "squeeze and excite": """m = ReduceMean<axes=[2,3], keepdims=0>(a) g = Gemm(m, square)
        s = HardSigmoid(g) u = Unsqueeze(s, last_two) b = Mul(a, u)""",
    "resize": 'b = Resize<mode="linear">(a, , scales)',
    "cubic resize": 'b = Resize<mode="cubic">(a, , scales)',
    "max pool": "b = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)",
    "softmax over channels": "b = Softmax<axis=1>(a)",
    "prelu": "b = PRelu(a, slopes)",
    "instance norm": "b = InstanceNormalization(a, vector, vector)",
    "group norm": """g = Reshape(a, groups) n = InstanceNormalization(g, pair, pair)
        s = Shape(a) b = Reshape(n, s)""",
    "channels-last mlp": """t = Transpose<perm=[0,2,3,1]>(a) n = LayerNormalization(t, vector)
        m = MatMul(n, square) b = Transpose<perm=[0,3,1,2]>(m)""",
    "tokens": """f = Reshape(a, tokens) t = Transpose<perm=[0,2,1]>(f) m = MatMul(t, square)
        u = Transpose<perm=[0,2,1]>(m) s = Shape(a) b = Reshape(u, s)""",
    "pixel shuffle": """c = Concat<axis=1>(a, a, a, a)
        b = DepthToSpace<blocksize=2, mode="CRD">(c)""",
}


@pytest.mark.parametrize("middle", BETWEEN_CONVOLUTIONS.values(), ids=BETWEEN_CONVOLUTIONS)
def test_no_transpose_between_convolutions(middle):
    proto = build(
        f"(float[N,4,6,8] x) => (float[N,4,H,W] y) {{ a = Conv(x, w) {middle} y = Conv(b, w) }}",
        w=(4, 4, 1, 1), square=(4, 4), last_two=[2, 3], scales=[1.0, 1, 2, 2], slopes=(4, 1, 1),
        vector=(4,), pair=(2,), groups=[0, 2, -1], tokens=[0, 4, -1],
    )  # fmt: skip
    assert "TRANSPOSE" not in ops(agrees(proto, (2, 4, 6, 8), nhwc=True))


def test_one_dimensional_convolutions_are_not_reshaped_in_between():
    proto = build(
        """(float[1,4,T] x) => (float[1,4,U] y) {
            a = Conv<pads=[2,2], dilations=[2]>(x, w) b = Relu(a)
            c = MaxPool<kernel_shape=[2], strides=[2]>(b) y = Conv(c, w)
        }""",
        w=(4, 4, 3),
    )
    names = [node.op for node in agrees(proto, (1, 4, 20), (1, 4, 9)).nodes()]
    assert names[2:-2] == ["CONV_2D", "MAX_POOL_2D", "CONV_2D"]


def test_the_transposes_of_tf2onnx_cancel():
    proto = build(
        """(float[1,8,8,3] x) => (float[1,6,6,4] y) {
            t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) u = Transpose<perm=[0,2,3,1]>(c)
            y = Add(u, bias)
        }""",
        w=(4, 3, 3, 3),
        bias=(4,),
    )
    assert ops(agrees(proto)) == {"CONV_2D": 1}
    model = converted(proto, nhwc=True)
    assert "--layout changed nothing" in model.notes[0]
    assert [t.shape for t in (*model.graphs[0].inputs, *model.graphs[0].outputs)] == [
        (1, 8, 8, 3),
        (1, 6, 6, 4),
    ]


def test_a_dense_layer_reads_a_flattened_image_channels_last():
    proto = build(
        "(float[N,3,5,6] x) => (float[N,2] y) { c = Conv(x, w) f = Flatten(c) y = Gemm(f, v) }",
        w=(4, 3, 3, 3),
        v=(48, 2),
    )
    model = agrees(proto, (2, 3, 5, 6), nhwc=True)
    assert ops(model) == {"CONV_2D": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}


NUMBERS = {
    "root2": math.sqrt(2), "inverse": math.sqrt(0.5), "half": 0.5, "one": 1.0, "three": 3.0,
    "six": 6.0, "zero": 0.0, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi), "huge": 1e6,
}  # fmt: skip
ERF = "d = Div(x, root2) e = Erf(d) s = Add(e, one)"


def curve(body):
    return build(f"(float[4,50] x) => (float[4,50] y) {{ {body} }}", **NUMBERS)


@pytest.mark.parametrize(
    ("body", "op", "options"),
    [
        (f"{ERF} m = Mul(x, s) y = Mul(m, half)", "GELU", {"approximate": False}),
        (f"{ERF} m = Mul(half, s) y = Mul(x, m)", "GELU", {"approximate": False}),
        (
            "d = Mul(inverse, x) e = Erf(d) s = Add(one, e) m = Mul(x, half) y = Mul(m, s)",
            "GELU",
            {"approximate": False},
        ),
        (
            """p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) s = Mul(r, slope) t = Tanh(s)
            u = Add(t, one) m = Mul(x, half) y = Mul(m, u)""",
            "GELU",
            {"approximate": True},
        ),
        (
            "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
            "HARD_SWISH",
            {},
        ),
        ("h = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, h)", "HARD_SWISH", {}),
    ],
)
def test_spelled_out_activations_become_one_op(body, op, options):
    model = agrees(curve(body), {"x": normal(4, 50) * 3})
    assert [(node.op, node.options) for node in model.nodes()] == [(op, options)]


@pytest.mark.parametrize(
    "body",
    [
        "h = HardSigmoid(x) y = Mul(x, h)",
        "e = Erf(x) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)",
        f"{ERF} c = Min(x, huge) m = Mul(c, s) y = Mul(m, half)",
    ],
)
def test_curves_that_only_look_alike_are_kept(body):
    assert not {"GELU", "HARD_SWISH"} & set(ops(agrees(curve(body), {"x": normal(4, 50) * 3})))


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, gamma, beta)",
        """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[-1]>(p)
        e = Add(v, epsilon) s = Sqrt(e) n = Div(c, s) g = Mul(n, gamma) y = Add(g, beta)""",
        """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) p = Mul(c, c) v = ReduceMean<axes=[-1]>(p)
        e = Add(v, epsilon) s = Sqrt(e) r = Reciprocal(s) g = Mul(r, gamma) a = Mul(x, g)
        n = Neg(m) h = Mul(n, g) b = Add(h, beta) y = Add(a, b)""",
        """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) p = Mul(c, c) v = ReduceMean<axes=[-1]>(p)
        e = Add(v, epsilon) s = Sqrt(e) r = Reciprocal(s) g = Mul(r, gamma) a = Mul(x, g)
        h = Mul(m, g) b = Sub(beta, h) y = Add(a, b)""",
        """t = ReduceSum(x, last) m = Div(t, eight) p = Mul(x, x) u = ReduceSum(p, last)
        q = Div(u, eight) n = Mul(m, m) v = Sub(q, n) e = Add(v, epsilon) s = Sqrt(e)
        r = Reciprocal(s) g = Mul(r, gamma) c = Sub(x, m) a = Mul(c, g) y = Add(a, beta)""",
    ],
    ids=["one op", "PyTorch", "Keras 3", "Keras 2", "Flax"],
)
def test_a_layer_norm_has_one_form(body):
    text = f"(float[B,S,8] x) => (float[B,S,8] y) {{ {body} }}"
    proto = build(text, gamma=(8,), beta=(8,), two=2.0, epsilon=1e-5, last=[-1], eight=8.0)
    model = agrees(proto, (2, 5, 8))
    assert ops(model) == {
        "MEAN": 2,
        "SUB": 1,
        "SQUARED_DIFFERENCE": 1,
        "ADD": 2,
        "RSQRT": 1,
        "MUL": 2,
    }
    last = model.graphs[0].nodes[-2:]
    assert [(node.op, node.input(1).data.shape) for node in last] == [("MUL", (8,)), ("ADD", (8,))]


@pytest.mark.parametrize(("axis", "fused"), [(1, True), (0, False)])
def test_a_spelled_out_softmax_is_one_op(axis, fused):
    text = f"""(float[3,5] x) => (float[3,5] y) {{
        m = ReduceMax<axes=[{axis}]>(x) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, axes)
        y = Div(e, t)
    }}"""
    assert (ops(agrees(build(text, axes=[axis]))) == {"SOFTMAX": 1}) == fused


def test_a_result_that_is_read_twice_is_not_fused_away():
    proto = build(
        """(float[2,4] x) => (float[2,4] m, float[2,4] y) {
            m = MatMul(x, w) a = Add(m, b) y = Relu(a)
        }""",
        w=(4, 4),
        b=(4,),
    )
    assert ops(agrees(proto)) == {"FULLY_CONNECTED": 1, "ADD": 1}


@pytest.mark.parametrize(("limit", "expected"), [(2.0, {"LESS"}), (2.5, {"CAST", "LESS"})])
def test_integers_are_compared_as_integers(limit, expected):
    proto = build("(int32[4] x) => (bool[4] y) { f = Cast<to=1>(x) y = Less(f, c) }", c=limit)
    assert set(ops(agrees(proto, {"x": np.arange(4, dtype=np.int32)}))) == expected


def test_tied_weights_stay_one_tensor():
    proto = build(
        """(int64[1,S] x) => (float[1,S,50] y) {
            e = Gather(table, x) t = Transpose(table) y = MatMul(e, t)
        }""",
        table=(50, 32),
    )
    lookup, head = agrees(proto, {"x": np.array([[3, 49, 0]])}).nodes()
    assert (lookup.op, head.op) == ("GATHER", "FULLY_CONNECTED")
    assert lookup.input(0) is head.input(1)


@pytest.mark.parametrize(("before", "padding"), [("Relu", "PAD"), ("Neg", "MIRROR_PAD")])
def test_max_pool_padding_does_not_stretch_the_range(before, padding):
    proto = build(
        f"""(float[1,2,8,8] x) => (float[1,2,4,4] y) {{
            a = {before}(x) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)
        }}"""
    )
    assert list(ops(agrees(proto, nhwc=True)))[1:] == [padding, "MAX_POOL_2D"]
