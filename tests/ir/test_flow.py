from quantkit.ir import GraphBuilder, Model, Names, Node
from quantkit.ir.flow import Dependencies, same_values, state_links, variables
from quantkit.ir.running import run_with


def looping_model():
    """A loop adds x to a variable, whose handle it is passed. Its value is then read outside."""
    names = Names()
    main, condition, body = (GraphBuilder(name, names) for name in ("main", "condition", "body"))
    x, h = main.input("x", (1,)), main.input("h", (1,))
    handle = main.add("VAR_HANDLE", [], (), "resource", "handle", shared_name=b"total")
    for graph in condition, body:
        graph.input(f"{graph.graph.name}/x", (1,))
        graph.input(f"{graph.graph.name}/handle", (), "resource")
    condition.finish(condition.add("LESS", [condition.graph.inputs[0]] * 2, (1,), "bool"))
    inner, passed = body.graph.inputs
    body.graph.append(Node("ASSIGN_VARIABLE", [passed, inner], []))
    body.finish(body.add("NEG", [inner], (1,), name="next"), passed)
    results = [main.tensor("result", (1,)), main.tensor("handle/out", (), "resource")]
    main.graph.append(Node("WHILE", [x, handle], results, subgraphs=[condition.graph, body.graph]))
    read = main.add("READ_VARIABLE", [handle], (1,), name="read")
    model = Model.of(main.finish(read, main.add("ABS", [h], (1,), name="y")))
    return run_with(model, {"read": "h"})


def test_loops_variables_and_state_pairs_each_carry_one_value():
    links = {frozenset(t.name for t in link.tensors) for link in same_values(looping_model())}
    assert links == {
        frozenset({"x", "next", "condition/x", "body/x", "result"}),
        frozenset({"handle", "condition/handle", "body/handle", "handle/out"}),
        frozenset({"body/x", "read"}),
        frozenset({"read", "h"}),
    }


def test_a_handle_is_followed_into_a_loop():
    (variable,) = variables(model := looping_model())
    assert variable.keys == [("", "total")]
    assert [node.graph for node in variable.reads + variable.assignments] == model.graphs[::2]


def test_dependencies_reach_the_next_call_only_through_state():
    model = looping_model()
    x, y = model.graphs[0].inputs[0], model.graphs[0].outputs[1]
    assert y not in Dependencies(model.nodes()).after([x])
    across_calls = Dependencies(model.nodes(), state_links(model))
    assert y in across_calls.after([x]) and x in across_calls.before([y])
