"""What the GPU would leave to the CPU, or get wrong, is written as ops that it runs."""

import numpy as np
import pytest

from quantkit.ir import Node
from quantkit.passes.respelling import GPU_RESPELLINGS
from tests.gpu.kit import built, for_gpu, left_to_cpu, on_gpu
from tests.planner.kit import Net, f32, i32, quantized

VOLUME = (1, 2, 3, 4, 6)
IMAGE = (1, 6, 4, 6)


def inside(build, shape=VOLUME):
    """The model's own input and output have few axes."""

    def model(net, x):
        y = build(net, net.reshape(net.op("TANH", x), *shape))
        return net.op("TANH", net.reshape(y, 1, int(np.prod(y.shape))))

    return built(model, (1, int(np.prod(shape))))


def one(op, *constants, shape=None, **options):
    return lambda net, x: net.add(op, [x, *constants], shape or x.shape, **options)


def dilated(net, x):
    x = net.add("SPACE_TO_BATCH_ND", [x, i32(3), i32([2, 5])], (3, 6, 4))
    x = net.add("EXPAND_DIMS", [x, np.int32(1)], (3, 1, 6, 4))
    operands = [x, net.normal(5, 1, 3, 4), net.normal(5)]
    x = net.add("CONV_2D", operands, (3, 1, 4, 5), padding="VALID", stride_h=1, stride_w=1)
    return net.add("BATCH_TO_SPACE_ND", [net.reshape(x, 3, 4, 5), i32(3), i32([0, 1])], (1, 11, 5))


def convolution_3d(net, x):
    strides = {f"stride_{axis}": 1 for axis in "dhw"}
    y = net.add("CONV_3D", [x, net.normal(2, 3, 3, 6, 4, std=0.2)], (*VOLUME[:4], 4), **strides)
    return net.op("MUL", y, net.op("LOGISTIC", y))


def group_norm(net, x):
    mean = net.add("MEAN", [x, i32(1, 2, 4)], (1, 1, 1, 4, 1), keep_dims=True)
    return net.op("MUL", net.op("SUB", x, mean), net.normal(4, 6))


def heads(net, x):
    x = net.add("TRANSPOSE", [x, i32(2, 0, 3, 1, 4)], (3, 1, 4, 2, 6))
    q, k, v = parts = [net.tensor("part", (1, 4, 2, 6)) for _ in range(3)]
    net.graph.append(Node("UNPACK", [x], parts, {"num": 3, "axis": 0}))
    return net.op("SUB", net.op("MUL", q, k), v)


def halves(net, x):
    return net.op("SUB", *net.split(x, 2))


def selection(net, x):
    row = net.add("MEAN", [x, i32(1)], (1, 1, 4, 6), keep_dims=True)
    return net.add("SELECT_V2", [net.normal(*IMAGE) > 0, x, row], IMAGE)


def guarded(net, x):
    y = net.op("SOFTMAX", x, beta=1.0)
    is_nan = net.add("NOT_EQUAL", [y, y], y.shape, "bool")
    return net.add("SELECT_V2", [is_nan, f32(0), y], y.shape)


def masked_and_guarded(net, x):
    return guarded(net, net.op("ADD", x, np.where(np.tri(4, 6), 0, -np.inf)))


BLOCKS, MARGINS = i32(2, 3), i32([1, 1], [0, 2])
CASES = [
    ("dilation", dilated, (1, 11, 4)),
    ("space-to-batch", one("SPACE_TO_BATCH_ND", BLOCKS, MARGINS, shape=(6, 4, 2, 6)), IMAGE),
    ("batch-to-space", one("BATCH_TO_SPACE_ND", BLOCKS, MARGINS, shape=IMAGE), (6, 4, 2, 6)),
    ("softmax-guards", masked_and_guarded, IMAGE),
    ("full-selection", selection, IMAGE),
    ("tempered-softmax", one("SOFTMAX", beta=3.0), IMAGE),
    ("log-softmax", lambda n, x: n.op("MUL", n.op("LOG_SOFTMAX", x), 0.3), IMAGE),
    ("unit-length", one("L2_NORMALIZATION"), IMAGE),
    ("merged-elementwise", convolution_3d, VOLUME),
    ("merged-reductions", group_norm, VOLUME),
    ("merged-softmax", one("SOFTMAX", beta=1.0), VOLUME),
    ("merged-rows", lambda n, x: n.dense(x, 5, activation="RELU"), VOLUME),
    (
        "merged-products",
        lambda n, x: n.add("BATCH_MATMUL", [x, n.op("ABS", x)], (1, 2, 3, 4, 4), adj_y=True),
        VOLUME,
    ),
    ("merged-joins", lambda n, x: n.concat(x, n.op("ABS", x)), VOLUME),
    (
        "merged-joins",
        lambda n, x: n.add("PACK", [x, n.op("ABS", x)], (1, 6, 2, 4, 6), axis=2, values_count=2),
        IMAGE,
    ),
    ("flat-indices", one("GATHER", np.int64([[2], [0]]), shape=(1, 2, 2, 1, 4, 6), axis=2), VOLUME),
    ("repetition", one("BROADCAST_TO", i32(2, 3, 5), shape=(2, 3, 5)), (3, 1)),
    ("repetition", one("TILE", i32(1, 2, 1, 1, 3), shape=(1, 4, 3, 4, 18)), VOLUME),
    ("padded-images", one("PAD", i32([0, 0], [1, 2], [0, 0]), shape=(2, 9, 3)), (2, 6, 3)),
    ("padding", one("PAD", i32(*[[0, 0], [1, 0]] * 2, [0, 1]), shape=(1, 3, 3, 5, 7)), VOLUME),
    ("relabelling", one("SQUEEZE", shape=IMAGE[1:], squeeze_dims=[0]), IMAGE),
    ("transposition", heads, VOLUME),
    ("slicing", halves, VOLUME),
    ("running-sums", one("CUMSUM", np.int32(1), exclusive=True), IMAGE),
]


def test_each_respelling_has_a_case():
    assert {name for name, *_ in CASES} >= {rule.name for rule in GPU_RESPELLINGS}


@pytest.mark.parametrize("name, build, shape", CASES, ids=[name for name, *_ in CASES])
def test_the_gpu_runs_all_of_it(name, build, shape, gpu):
    result = for_gpu(inside(build, shape), data=None)
    assert name in result.plan.saved()["fusions"]
    assert on_gpu(gpu, result) > 45
    assert gpu.declined() is None


@pytest.mark.parametrize("name", ["padded-images", "running-sums"])
def test_the_gpu_takes_these_as_they_are_and_gets_them_wrong(name, gpu):
    build, shape = next(case for each, *case in CASES if each == name)
    assert on_gpu(gpu, quantized(inside(build, shape), "float", None)) < 10
    assert gpu.declined() is None


def test_a_dilated_convolution_is_one_op():
    (layer,) = for_gpu(inside(dilated, (1, 11, 4)), data=None).nodes("CONV_2D", "TRANSPOSE")
    assert layer.options["dilation_w_factor"] == 3


def test_a_split_with_an_empty_part_stays_as_it_is():
    def all_and_nothing(net, x):
        parts = [net.tensor("part", (*VOLUME[:4], size)) for size in (6, 0)]
        operands = [x, net.constant(i32(6, 0)), net.constant(np.int32(4))]
        net.graph.append(Node("SPLIT_V", operands, parts, {"num_splits": 2}))
        return parts[0]

    assert for_gpu(inside(all_and_nothing), data=None).nodes("SPLIT_V")


@pytest.mark.parametrize("recipe", ["fp16", "weights-int8", "int8"])
def test_only_the_cast_of_int64_ids_stays_on_the_cpu(recipe, gpu):
    net = Net()
    rows = net.add("GATHER", [net.normal(3000, 8), net.input("ids", (1, 5), "int64")], (1, 5, 8))
    data = {"ids": np.random.default_rng(0).integers(0, 3000, (16, 5))}
    result = for_gpu(net.model(net.dense(rows, 8)), recipe, data=data)
    assert on_gpu(gpu, result, data) > 30
    assert [each.op for each in left_to_cpu(gpu, result.model)] == ["CAST"]
