"""Unknown sizes survive, and known ones stay known."""

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.importer.values import sizes
from tests.onnx_import.models import agrees, build, converted, normal, ops

ATTENTION = build(
    """(float[B,S,16] x, int64[B,S] mask) => (float[B,S,16] y) {
        shape = Shape(x)
        leading = Slice(shape, zero, two)
        split = Concat<axis=0>(leading, heads)
        q = MatMul(x, w)
        r = Reshape(q, split)
        query = Transpose<perm=[0,2,1,3]>(r)
        key = Transpose<perm=[0,2,3,1]>(r)
        scores = MatMul(query, key)
        scaled = Div(scores, root)
        kept = Cast<to=1>(mask)
        bias = Unsqueeze(kept, middle)
        masked = Add(scaled, bias)
        weights = Softmax(masked)
        mixed = MatMul(weights, query)
        back = Transpose<perm=[0,2,1,3]>(mixed)
        y = Reshape(back, shape)
    }""",
    zero=[0], two=[2], heads=[4, -1], w=(16, 16), root=2.5, middle=[1, 2],
)  # fmt: skip


def attention_feed(batch, length):
    return {"x": normal(batch, length, 16), "mask": (normal(batch, length) > 0).astype(np.int64)}


def test_attention_runs_at_any_length_and_keeps_its_known_sizes():
    model = agrees(ATTENTION, attention_feed(1, 7), attention_feed(3, 2), attention_feed(1, 40))
    shapes = {node.op: node.outputs[0].shape for node in model.nodes()}
    assert shapes["FULLY_CONNECTED"] == (-1, -1, 16)
    assert shapes["SOFTMAX"] == (-1, 4, -1, -1)
    assert shapes["BATCH_MATMUL"] == (-1, 4, -1, 4)
    assert "DIV" not in shapes


def test_an_input_shape_fixes_every_size_of_that_name_and_folds_the_arithmetic():
    model = converted(ATTENTION, input_shapes={"x": [1, 9, 16]})
    assert [t.shape for t in model.graphs[0].inputs] == [(1, 9, 16), (1, 9)]
    assert all(-1 not in t.shape for t in model.tensors())
    assert "SHAPE" not in ops(model)


def test_one_unknown_size_needs_no_shape_op():
    model = converted(ATTENTION, input_shapes={"x": [1, -1, 16]})
    assert model.graphs[0].outputs[0].shape == (1, -1, 16)
    assert "SHAPE" not in ops(model)


def test_a_target_with_fixed_shapes_gets_a_batch_of_one_and_asks_for_the_rest():
    with pytest.raises(QuantkitError, match="--input-shape x=1,N,16"):
        converted(ATTENTION, static=True)
    model = converted(ATTENTION, input_shapes={"mask": [-1, 5]}, static=True)
    assert model.graphs[0].inputs[0].shape == (1, 5, 16)
    assert model.notes == ["The unknown batch size of input 'x' was set to 1."]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"ids": [1, 2]}, "names 'ids', but the inputs of test.onnx are 'x', 'mask'"),
        ({"x": [1, 9]}, r"declares \['B', 'S', 16\]"),
        ({"x": [1, 9, 17]}, r"declares \['B', 'S', 16\]"),
        ({"x": [10**7, 10**7, 16]}, "--input-shape for 'x'.* values"),
    ],
)
def test_a_wrong_input_shape_is_refused(shapes, message):
    with pytest.raises(QuantkitError, match=message):
        converted(ATTENTION, input_shapes=shapes)


@pytest.mark.parametrize("given", [[1, 3, 10, 12], [1, 10, 12, 3]])
def test_with_nhwc_an_input_shape_may_be_in_either_order(given):
    proto = build("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    model = converted(proto, input_shapes={"x": given}, nhwc=True)
    assert model.graphs[0].outputs[0].shape == (1, 10, 12, 3)


IMAGE_OPS = {
    "strided": "y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)",
    "same upper": 'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)',
    "same lower": 'y = Conv<strides=[2,2], auto_pad="SAME_LOWER">(x, w)',
    "ceil": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    "average": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "transposed": "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)",
    "nearest": """y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">
        (x, , twice)""",
    "u-net": """d = Conv<strides=[2,2]>(x, w) e = Conv<strides=[2,2], pads=[1,1,1,1]>(d, w)
        s = Shape(x) u = Resize<mode="linear">(e, , , s) y = Concat<axis=1>(u, x)""",
    "halved": """u = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)
        y = Resize<mode="linear">(u, , halved)""",
    "crop": "y = Slice(x, starts, ends, spatial)",
    "tokens": """d = Conv<strides=[2,2]>(x, w) e = Conv<strides=[2,2]>(d, w) s = Shape(e)
        f = Reshape(e, tokens) g = Softmax(f) y = Reshape(g, s)""",
    "float sizes": """s = Shape(x) f = Cast<to=1>(s) m = Mul(f, twice) i = Cast<to=7>(m)
        r = Resize<mode="linear">(x, , , i) y = Conv(r, w)""",
    "expand": """s = Shape(x) c = Equal(s, minus) t = Where(c, ones, s) e = Expand(pixel, t)
        a = Add(e, x) y = Conv(a, w)""",
    "reflect": 'y = Pad<mode="reflect">(x, pads)',
    "edge": 'y = Pad<mode="edge">(x, pads)',
    "causal": "y = Trilu<upper=0>(x)",
}


@pytest.mark.parametrize("body", IMAGE_OPS.values(), ids=IMAGE_OPS)
def test_images_of_any_size(body):
    proto = build(
        f"(float[N,3,H,W] x) => (float[N,C,A,B] y) {{ {body} }}",
        w=(3, 3, 3, 3), twice=[1.0, 1, 2, 2], starts=[1, -4], ends=[-1, 2**62], spatial=[2, 3],
        tokens=[0, 0, -1], minus=-1, halved=[1.0, 1, 0.5, 0.5],
        ones=[1, 1, 1, 1], pixel=(3, 1, 1),
        pads=[0, 0, 1, 2, 0, 0, 2, 0],
    )  # fmt: skip
    model = agrees(proto, (1, 3, 8, 11), (2, 3, 13, 10), nhwc=True)
    assert model.graphs[0].outputs[0].shape[-1] in (3, 6)


def test_an_input_without_a_shape_needs_one():
    proto = build("(float[] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(QuantkitError, match=r"'x' has no shape.*--input-shape"):
        converted(proto)
    assert converted(proto, input_shapes={"x": [-1, 3]}).graphs[0].outputs[0].shape == (-1, 3)


def test_a_size_cast_to_float_keeps_the_fractions_beside_it():
    text = """(float[N] x) => (float[2] y) {
        s = Shape(x) f = Cast<to=1>(s) y = Concat<axis=0>(f, half)
    }"""
    agrees(build(text, half=[0.5]), (3,))


def test_a_mask_that_masks_nothing_folds_away():
    proto = build(
        """(float[B,S,4] x) => (float[B,S,S] y) {
            t = Transpose<perm=[0,2,1]>(x) scores = MatMul(x, t) s = Shape(scores)
            ones = Expand(one, s) kept = Equal(ones, one) mask = Where(kept, zero, low)
            masked = Add(scores, mask) p = Softmax(masked) nan = IsNaN(p) y = Where(nan, zero, p)
        }""",
        one=1, zero=0.0, low=-np.inf,
    )  # fmt: skip
    assert ops(agrees(proto, (2, 5, 4))) == {"BATCH_MATMUL": 1, "SOFTMAX": 1}


def test_symbolic_sizes_agree_with_integers():
    random = np.random.default_rng(0)
    operations = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: a // 2,
        lambda a, b: (a + 2) // 3,
        lambda a, b: a % 4,
        sizes.minimum,
        sizes.maximum,
    ]
    for _ in range(300):
        pool = [(sizes.unknown(least=1), int(random.integers(1, 30))) for _ in range(2)]
        numbers = {sizes.as_unknown(size): number for size, number in pool}
        pool += [(number, number) for number in (-3, 1, 5)]
        for _ in range(6):
            operation = operations[random.integers(len(operations))]
            a, b = (pool[index] for index in random.integers(len(pool), size=2))
            size, number = map(operation, a, b)
            pool.append((size, number))
            assert sizes.evaluate(size, numbers) == number
            bound = sizes.lower_bound(size)
            assert bound is None or bound <= number


def test_a_product_of_sizes_divides_exactly():
    batch, length = sizes.unknown(), sizes.unknown()
    assert batch * (length + 1) * 384 // (batch * 12 * (length + 1)) == 32
