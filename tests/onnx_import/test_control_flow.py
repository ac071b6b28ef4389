"""Recurrent layers, loops and branches."""

import numpy as np
import pytest

from tests.onnx_import.models import agrees, build, converted, normal, ops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, attributes="", directions=1, steps="T", lengths=False):
    rows = GATES[op] * 5
    declared, given = (", int32[B] lengths", ", lengths") if lengths else ("", "")
    return build(
        f"""(float[{steps},B,3] x {declared}) => (float[T,D,B,5] y, float[D,B,5] h) {{
            y, h = {op}<hidden_size=5 {attributes}>(x, w, r, b {given})
        }}""",
        w=(directions, rows, 3),
        r=(directions, rows, 5),
        b=(directions, 2 * rows),
    )


@pytest.mark.parametrize("op", GATES)
def test_a_recurrent_layer_is_a_loop_around_dense_layers_with_constant_weights(op):
    model = agrees(recurrent(op), (6, 2, 3), (1, 1, 3), (9, 3, 3))
    (loop,) = (node for node in model.nodes() if node.op == "WHILE")
    dense = [node for node in loop.subgraphs[1].nodes if node.op == "FULLY_CONNECTED"]
    assert dense
    assert all(node.input(1).data is not None for node in dense)
    assert model.graphs[0].outputs[0].shape == (-1, 1, -1, 5)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", ", linear_before_reset=1"),
        ("LSTM", ", clip=0.7"),
        ("LSTM", ", input_forget=1"),
        ("LSTM", ', direction="reverse"'),
        ("RNN", ', activations=["Relu"]'),
        (
            "GRU",
            ', activations=["HardSigmoid", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4]',
        ),
    ],
)
def test_recurrent_options(op, attributes):
    agrees(recurrent(op, attributes, steps=4), (4, 2, 3))


@pytest.mark.parametrize("op", GATES)
def test_both_directions_respect_each_sequences_length(op):
    proto = recurrent(op, ', direction="bidirectional"', directions=2, lengths=True)
    agrees(proto, {"x": normal(5, 3, 3), "lengths": np.array([5, 2, 3], np.int32)})


def test_a_single_step_needs_no_loop():
    assert "WHILE" not in ops(agrees(recurrent("LSTM", steps=1), (1, 2, 3)))


BRANCHES = """y = If(flag) <
    then_branch = a () => (float[N,M] t) { m = MatMul(x, w) t = Relu(m) },
    else_branch = b () => (float[N,M] e) { e = Concat<axis=1>(x, doubled) }
>"""


def test_branches_read_outer_values_and_may_differ_in_size():
    text = f"(float[N,4] x, bool flag) => (float[N,M] y) {{ doubled = Add(x, x) {BRANCHES} }}"
    feeds = [
        {"x": normal(n, 4), "flag": np.array(f)} for n, f in ((2, True), (3, False), (1, True))
    ]
    assert ops(agrees(build(text, w=(4, 4)), *feeds))["IF"] == 1


def test_a_condition_on_known_sizes_picks_its_branch():
    text = f"""(float[N,4] x) => (float[N,M] y) {{
        doubled = Add(x, x) s = Shape(x) width = Gather(s, one) flag = Equal(width, four) {BRANCHES}
    }}"""
    model = agrees(build(text, w=(4, 4), one=1, four=4), (2, 4))
    assert ops(model) == {"FULLY_CONNECTED": 1}


def loop(step, trips="count", going="going", collected="Identity(next)"):
    return build(
        f"""(float[N,4] x, int64 count) => (float[M,4] y, float[T,A,B] all) {{
            y, all = Loop({trips}, start, x) <body = step (int64 i, bool going, float[M,4] state)
                => (bool more, float[M,4] next, float[A,B] row) {{
                {step} more = Identity({going}) row = {collected}
            }}>
        }}""",
        w=(4, 4), start=True, limit=300.0, three=3,
    )  # fmt: skip


def counts(*numbers):
    return [{"x": np.abs(normal(n + 1, 4)), "count": np.array(n)} for n in numbers]


def test_a_counted_loop_writes_its_rows_in_place():
    model = agrees(loop("m = MatMul(state, w) next = Tanh(m)"), *counts(3, 1, 5))
    assert ops(model)["DYNAMIC_UPDATE_SLICE"] == 1


@pytest.mark.parametrize("trips", ["count", ""])
def test_a_loop_stops_when_its_condition_fails(trips):
    step = "next = Add(state, state) top = ReduceMax<keepdims=0>(next) low = Less(top, limit)"
    agrees(loop(step, trips, going="low"), *counts(2, 20))


def test_weights_that_a_loop_only_passes_on_stay_constants():
    proto = build(
        """(float[2,4] x) => (float[2,4] y) {
            same, y = Loop(three, , w, x) <body = step (int64 i, bool going, float[4,4] v,
                float[2,4] state) => (bool more, float[4,4] passed, float[2,4] next) {
                more = Identity(going) passed = Identity(v) next = MatMul(state, v)
            }>
        }""",
        w=(4, 4),
        three=3,
    )
    assert ops(agrees(proto))["FULLY_CONNECTED"] == 1


def test_a_carried_value_may_grow():
    model = agrees(loop("next = Concat<axis=0>(state, x)", collected="Neg(x)"), *counts(1, 3))
    assert model.graphs[0].outputs[0].shape == (-1, 4)


def test_nested_control_flow_reaches_the_outermost_values():
    step = """next = Loop(three, , state) <body = inner (int64 j, bool g, float[M,4] s)
        => (bool g2, float[M,4] s2) {
        g2 = Identity(g) same = Equal(i, j)
        s2 = If(same) <then_branch = a () => (float[M,4] t) { t = Add(s, x) },
                       else_branch = b () => (float[M,4] e) { e = Identity(s) }>
    }>"""
    assert ops(agrees(loop(step), *counts(2, 4)))["WHILE"] == 2


def test_deeply_nested_loops_are_not_rebuilt_at_every_level():
    body, depth = "s0 = Neg(x0)", 25
    for n in range(depth):
        body = f"""s{n + 1} = Loop(count, start, x{n + 1}) <body = b{n} (int64 i{n}, bool g{n},
            float[1] x{n}) => (bool more{n}, float[1] s{n}) {{
            {body} more{n} = Less(i{n}, count) }}>"""
    proto = build(f"(float[1] x{depth}) => (float[1] s{depth}) {{ {body} }}", count=1, start=True)
    assert ops(converted(proto))["WHILE"] == depth


def test_sequences_are_unrolled():
    proto = build(
        """(float[N,3,4] x) => (float[N,4,4] y) {
            rows = SplitToSequence<axis=1, keepdims=0>(x) last = SequenceAt(rows, end)
            more = SequenceInsert(rows, last, front)
            y = ConcatFromSequence<axis=1, new_axis=1>(more)
        }""",
        end=-1,
        front=0,
    )
    agrees(proto, (2, 3, 4))
