import gc
import pickle
import weakref

import numpy as np
import pytest

from quantkit.ir import Graph, Names, Node, Tensor, check
from quantkit.ir.check import MalformedModelError
from quantkit.ir.packing import pack, unpack
from quantkit.ir.parameters import Parameters
from tests.planner.kit import Net, mlp


def assert_links_are_true(graph, tensors):
    for tensor in tensors:
        reads = {(n, i) for n in graph.nodes for i, t in enumerate(n.inputs) if t is tensor}
        returns = {(graph, i) for i, t in enumerate(graph.outputs) if t is tensor}
        assert sorted(map(hash, tensor.uses)) == sorted(map(hash, reads | returns))
        assert set(tensor.readers) == {node for node, _ in reads}
        assert tensor.is_returned == bool(returns)
        assert tensor.producer is next((n for n in graph.nodes if tensor in n.outputs), None)


@pytest.mark.parametrize("seed", range(10))
def test_random_edits_keep_producers_and_uses_true(seed):
    random, graph = np.random.default_rng(seed), Graph("main")
    tensors = [Tensor("x", "float32", (1,))]

    def some(items):
        return items[random.integers(len(items))]

    def new_node(outputs=None):
        tensors.append(Tensor(f"t{len(tensors)}", "float32", (1,)))
        return Node("ADD", [some(tensors), some(tensors)], outputs or tensors[-1:])

    edits = [
        lambda node: graph.insert_before(node, [new_node()]),
        lambda node: graph.insert_after(node, [new_node(), new_node()]),
        lambda node: graph.replace_node(node, [new_node(), new_node(node.outputs)]),
        lambda node: node.set_input(int(random.integers(4)), some(tensors)),
        lambda node: setattr(node, "inputs", node.inputs[:0:-1]),
        lambda node: setattr(node, "outputs", new_node().outputs),
        lambda node: setattr(graph, "nodes", [n for n in graph.nodes if n is not node]),
        lambda node: setattr(graph, "outputs", [some(tensors), some(tensors)]),
        lambda node: graph.replace_uses({some(tensors): some(tensors)}),
    ]
    for _ in range(40):
        graph.append(new_node())
        some(edits)(some(graph.nodes))
        assert_links_are_true(graph, tensors)


def test_copies_have_links_of_their_own():
    model = mlp(8, depth=1500)
    graph = model.graphs[0]
    for other in model.copy().graphs[0], pickle.loads(pickle.dumps(model)).graphs[0]:
        assert set(other.tensors()).isdisjoint(graph.tensors())
        assert_links_are_true(other, other.tensors()[-8:])
    excerpt = Graph.excerpt(graph.inputs, graph.nodes[0].outputs, graph.nodes[:1])
    assert_links_are_true(excerpt, excerpt.tensors())
    assert_links_are_true(graph, graph.tensors()[:8])


def test_a_dropped_model_frees_its_weights_without_the_garbage_collector():
    gc.disable()
    try:
        model = mlp(8)
        weights = weakref.ref(model.graphs[0].nodes[0].input(1).data)
        del model
        assert weights() is None
    finally:
        gc.enable()


def test_the_check_refuses_a_repeated_name():
    model = mlp(8)
    check(model, "building")
    model.graphs[0].nodes[0].outputs[0].name = "head"
    with pytest.raises(MalformedModelError, match=r"after renaming.*'head'"):
        check(model, "renaming")


def test_equal_constants_are_one_parameter_until_some_uses_get_another():
    net, weights = Net(), np.eye(4, dtype=np.float32)
    first = net.dense(net.input("x", (1, 4)), 4, weights=weights)
    second = net.dense(first, 4, weights=first.producer.input(1))
    model = net.model(net.dense(second, 4, weights=weights.copy()))
    parameters, nodes = Parameters(model), list(model.nodes())
    assert set(parameters.of(nodes[0].input(1)).uses) == {(node, 1) for node in nodes}
    parameters.assign([(node, 1) for node in nodes[1:]], 2 * weights, Names.of(model))
    assert parameters.of(nodes[0].input(1)).uses == [(nodes[0], 1)]
    assert set(parameters.of(nodes[1].input(1)).uses) == {(node, 1) for node in nodes[1:]}
    assert [node.input(1).data[0, 0] for node in nodes] == [1, 2, 2]
    check(model, "assigning")


@pytest.mark.parametrize(("bits", "packed"), [(4, [0x1E, 0x0F, 0x01]), (2, [0x36, 0x01])])
def test_packed_integers_start_at_the_low_bit(bits, packed):
    values = np.int8([-2, 1, -1, 0, 1])
    assert pack(values, bits).tolist() == packed
    assert unpack(np.uint8(packed), bits)[:5].tolist() == values.tolist()
