import numpy as np
import pytest

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.fidelity.parts import output_parts
from quantkit.ir import GraphBuilder, Model
from tests.verifier.models import dense, detector, normal

KEY = "serving_default"


def parts_of(b, output):
    return output_parts(Model.of(b.finish(output)), KEY)


def selected(b, output, feed):
    """The distinct values in each part, from a real run."""
    model = Model.of(b.finish(output))
    (value,) = LiteRTSession(export(model).to_bytes()).run(KEY, feed).values()
    return [np.unique(part.select(value)).tolist() for part in output_parts(model, KEY)]


def ones_and_twos(b, shape, widths, axis=-1):
    """A concat of the input's slices times 1 and times 2."""
    pieces, feed = [], {}
    for factor, width in enumerate(widths, 1):
        own = list(shape)
        own[axis] = width
        x = b.input(f"x{factor}", own)
        feed[x.name] = np.ones([5 if size < 0 else size for size in own], np.float32)
        pieces.append(b.add("MUL", [x, np.float32(factor)], own))
    joined = list(shape)
    joined[axis] = -1 if -1 in widths else sum(widths)
    return b.add("CONCATENATION", pieces, joined, axis=axis), feed


def test_a_concat_is_followed_through_a_flattening_reshape():
    parts = output_parts(detector(), KEY)
    assert [part.label for part in parts] == ["y[0:4]", "y[4:7]"]
    value = np.arange(42).reshape(1, 42)
    np.testing.assert_array_equal(parts[1].select(value), value.reshape(1, 6, 7)[..., 4:])


@pytest.mark.parametrize("seed", range(12))
def test_random_reshapes_and_transposes_keep_the_parts_apart(seed):
    random, b = np.random.default_rng(seed), GraphBuilder()
    y, feed = ones_and_twos(b, (2, 3, 4), (1, 5), axis=int(random.integers(3)))
    for _ in range(3):
        order = random.permutation(len(y.shape)).astype(np.int32)
        y = b.add("TRANSPOSE", [y, order], [y.shape[i] for i in order])
        shape = np.int32(random.permutation([2, 3, np.prod(y.shape) // 6]))
        y = b.add("RESHAPE", [y, shape], shape.tolist())
    assert selected(b, y, feed) == [[1], [2]]


def test_unknown_sizes_around_the_concat():
    b = GraphBuilder()
    y, feed = ones_and_twos(b, (1, -1, -1, 0), (4, 3))
    y = b.add("RESHAPE", [y, np.int32([1, -1, 7])], (1, -1, 7))
    y = b.add("TRANSPOSE", [y, np.int32([0, 2, 1])], (1, 7, -1))
    y = b.add("RESHAPE", [y, np.int32([-1])], (-1,))
    assert selected(b, y, feed) == [[1], [2]]


@pytest.mark.parametrize(
    ("widths", "expected"),
    [((-1, 2, 3), [[1], [2], [3]]), ((2, -1, 3), [[1], [2], [3]]), ((2, -1), [[1], [2]]),
     ((-1, -1), [[1, 2]])],
)  # fmt: skip
def test_pieces_of_unknown_size(widths, expected):
    b = GraphBuilder()
    assert selected(b, *ones_and_twos(b, (1, 0), widths)) == expected


def test_a_concat_is_followed_through_elementwise_ops():
    b = GraphBuilder()
    y, feed = ones_and_twos(b, (1, 0), (2, 3))
    assert selected(b, b.add("ADD", [np.float32(10), y], y.shape), feed) == [[11], [12]]


def test_stacked_heads_are_parts():
    b = GraphBuilder()
    x = b.input("x", (1, 8))
    y = b.add("PACK", [dense(b, x, "a", 12), dense(b, x, "b", 12)], (1, 12, 2), axis=2)
    parts = parts_of(b, y)
    value = normal(1, 12, 2)
    assert [(part.kind, part.linear_head) for part in parts] == [("values", True)] * 2
    np.testing.assert_array_equal(parts[1].select(value), value[..., 1])


@pytest.mark.parametrize("op", ["PACK", "CONCATENATION"])
def test_time_steps_stay_one_part(op):
    b = GraphBuilder()
    h, weights, steps = b.input("x", (1, 4)), b.constant(normal(4, 4)), []
    for _ in range(5):
        h = b.add("TANH", [b.add("FULLY_CONNECTED", [h, weights, None], (1, 4))], (1, 4))
        steps.append(h)
    y = b.add(op, steps, (1, 5, 4) if op == "PACK" else (1, 20), name="y", axis=1)
    assert [part.label for part in parts_of(b, y)] == ["y"]


def test_a_growing_cache_stays_one_part():
    b = GraphBuilder()
    past, new = b.input("past", (1, -1, 4)), dense(b, b.input("x", (1, 1, 8)), "key", 4)
    assert len(parts_of(b, b.add("CONCATENATION", [past, new], (1, -1, 4), axis=1))) == 1


def test_pyramid_levels_are_joined_but_boxes_and_scores_are_not():
    b, levels, feed = GraphBuilder(), [], {}
    for size in (4, 2):
        x = b.input("x", (1, size, size, 3))
        feed[x.name] = np.ones(x.shape, np.float32)
        pieces = [b.add("MUL", [x, np.float32(factor)], x.shape) for factor in (1, 2)]
        both = b.add("CONCATENATION", pieces, (1, size, size, 6), axis=3)
        levels.append(b.add("RESHAPE", [both, np.int32([1, -1, 6])], (1, size**2, 6)))
    assert selected(b, b.add("CONCATENATION", levels, (1, 20, 6), axis=1), feed) == [[1], [2]]


@pytest.mark.parametrize(
    ("name", "units", "then", "kind"),
    [
        ("y", 10, None, "values"),
        ("y", 4, None, "values"),
        ("logits", 2, None, "logits"),
        ("embedding", 128, None, "values"),
        ("y", 10, "RELU", "values"),
        ("y", 3, "SOFTMAX", "probabilities"),
        ("y", 3, "LOG_SOFTMAX", "logits"),
    ],
)
def test_kinds(name, units, then, kind):
    b = GraphBuilder()
    y = dense(b, b.input("x", (1, 8)), name, units)
    assert [p.kind for p in parts_of(b, b.add(then, [y], y.shape) if then else y)] == [kind]


def test_integer_outputs_are_indices():
    b = GraphBuilder()
    y = b.add("ARG_MAX", [b.input("x", (1, 8)), np.int32(1)], (1,), "int32")
    assert [part.kind for part in parts_of(b, y)] == ["indices"]
