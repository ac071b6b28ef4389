import json
import re

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.importer.layer_names import name_sources
from quantkit.ir import GraphBuilder, Model, Node
from quantkit.planner.stored.plan_file import load_plan
from quantkit.planner.stored.recipes import load_recipe, recipe_text, resolve_rules, rule_text
from quantkit.precision import FLOAT, INT8, INT16X8, PRECISIONS
from tests.front.models import classifier

STEM = "net/relu/Relu;net/stem/MatMul;net/stem/BiasAdd"
SECOND, SQUASH, HEAD = "net/stem_2/MatMul", "net/squash/Tanh", "StatefulPartitionedCall:0"


@pytest.fixture
def resolve(tmp_path):
    def resolve(rules, model=None):
        path = tmp_path / "mine.toml"
        path.write_text(recipe_text("int8", [rules]), encoding="utf-8")
        recipe = load_recipe(path)
        name_sources(model := model or classifier())
        return resolve_rules(recipe, model, recipe.precision)

    return resolve


@pytest.mark.parametrize("name", PRECISIONS)
def test_built_in_recipes_have_no_rules(name):
    recipe = load_recipe(name.upper())
    assert (recipe.precision, recipe.rules) == (PRECISIONS[name], ())


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ('layer = "stem"', {STEM}),
        ('layer = "relu"', {STEM}),
        ('layer = "stem*"', {STEM, SECOND}),
        ('layer = "net/stem/BiasAdd"', {STEM}),
        (f'layer = "{STEM}"', {STEM}),
        ('layer = "*"', {STEM, SECOND, SQUASH, HEAD}),
        ('layer = ["squash", "stem_?"]', {SQUASH, SECOND}),
        ('layer = "head"', {HEAD}),
        ('layer = "y"', {HEAD}),
        ('op = "tanh"', {SQUASH}),
        ('descendants_of = "stem_2"', {SQUASH, HEAD}),
        ('descendants_of = "stem"\nop = "FULLY_CONNECTED"', {SECOND, HEAD}),
    ],
)
def test_selectors(resolve, selector, expected):
    rules = resolve(f'[[rule]]\n{selector}\nprecision = "float"')
    assert set(rules) == expected
    assert all(rule.precision == FLOAT for rule in rules.values())


def test_the_last_matching_rule_wins_whole(resolve):
    rules = resolve(
        '[[rule]]\nlayer = "stem*"\nprecision = "int16x8"\nper_tensor_weights = true\n'
        '[[rule]]\nlayer = "stem"\nrange = [0, 6]\nsymmetric_activations = true'
    )
    assert (rules[SECOND].precision, rules[SECOND].per_tensor_weights) == (INT16X8, True)
    assert (rules[STEM].precision, rules[STEM].per_tensor_weights) == (None, False)
    assert (rules[STEM].output_range, rules[STEM].symmetric_activations) == ((0.0, 6.0), True)
    assert rules[STEM].origin == 'rule 2 ("stem")'


def test_descendants_go_round_a_loop_and_out_of_it(resolve):
    main = GraphBuilder()
    condition, body = GraphBuilder("cond", main.names), GraphBuilder("body", main.names)
    limit = np.ones(1, np.float32)
    test = condition.add("LESS", [condition.input("c", (1,)), limit], (1,), "bool", name="test")
    early = body.add("ABS", [body.input("b", (1,))], (1,), name="early")
    late = body.add("EXP", [early], (1,), name="late")
    start = main.add("NEG", [main.input("x", (1,))], (1,), name="before")
    loop = main.tensor("loop", (1,))
    graphs = [condition.finish(test), body.finish(late)]
    main.graph.append(Node("WHILE", [start], [loop], subgraphs=graphs))
    model = Model.of(main.finish(main.add("NEG", [loop], (1,), name="after")))

    def picked(name):
        return set(resolve(f'[[rule]]\ndescendants_of = "{name}"\nprecision = "float"', model))

    assert picked("before") == {"loop", "test", "early", "late", "after"}
    assert picked("late") == {"test", "early", "late", "after"}


@pytest.mark.parametrize(
    "name", ["a[0]*?", 'say "hi" \\ there', "tab\t\x1b\x7f\n", "größe/\U0001f600", "{x}", "a;b"]
)
def test_a_printed_rule_picks_its_layer_alone(resolve, name):
    builder = GraphBuilder()
    x = builder.input("x", (1,))
    for layer in (name, "a0xy", "a;c"):
        x = builder.add("ABS", [x], (1,), name=layer)
    model = Model.of(builder.finish(x))
    text = rule_text(name, among=[node.name for node in model.nodes()])
    assert set(resolve(text, model)) == {name}


def test_a_printed_rule_is_short_where_it_can_be():
    assert 'layer = "net/relu/Relu"' in rule_text(STEM, among=[STEM, SECOND])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('layer = "stemm"\nprecision = "float"', 'rule 1 ("stemm") matches no layer'),
        ('layer = ["stem", "sqash"]\nprecision = "float"', "Did you mean 'squash'?"),
        ('layer = "STEM"\nprecision = "float"', "Did you mean 'stem'?"),
        ('layer = "ste"\nprecision = "float"', "matches no layer"),
        ('op = "CONV_2D"\nprecision = "float"', "matches no layer"),
        ('descendants_of = "head"\nprecision = "float"', "matches no layer"),
        ('op = "CONV2D"\nprecision = "float"', "Did you mean 'CONV_2D'?"),
        ('layer = "stem"', "needs at least one of precision"),
        ('precision = "float"', "needs at least one of layer"),
        ('Layer = "stem"\nprecision = "float"', "Did you mean 'layer'?"),
        ('layer = 3\nprecision = "float"', "must be a name in quotes"),
        ('layer = "stem"\nprecision = "int3"', "Use one of float, fp16"),
        ('layer = "stem"\nrange = [6, 0]', "must be [low, high]"),
        ('layer = "stem"\nrange = [0, inf]', "must be [low, high]"),
        ('layer = "stem"\nrange = [0, 2,5]', "must be [low, high]"),
        ('layer = "stem"\nper_tensor_weights = "yes"', "true or false"),
        ('layer = "squash"\nper_tensor_weights = true', "none of its layers has weights"),
        ('layer = "stem"\nprecision = "fp16"\nrange = [0, 1]', "which fp16 lacks"),
    ],
)
def test_a_bad_rule_is_named(resolve, rule, message):
    with pytest.raises(QuantkitError, match=r"mine\.toml.*" + re.escape(message)):
        resolve(f"[[rule]]\n{rule}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'recipe = "int8"', "must start with `version = 1`"),
        (b"version = 2\nnew_key = 1", "Upgrade quantkit"),
        (b'version = 1\n[rule]\nlayer = "a"', "double brackets"),
        (b"version = 1\n[[rules]]", "Did you mean 'rule'?"),
        (b'{"version": 1}', "not valid TOML"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
        ("version = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"#" * (2**20 + 1), "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(QuantkitError, match=r"bad\.toml.*" + re.escape(message)):
        load_recipe(tmp_path / "bad.toml")


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "r.toml").write_bytes(b'\xef\xbb\xbfversion = 1\r\nrecipe = "INT8"\r\n')
    assert load_recipe(tmp_path / "r.toml").precision == INT8


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(QuantkitError, match=r"Did you mean 'dynamic-int8'.*int16x8"):
        load_recipe("dynamic_int8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_that_was_edited_by_hand_loads(tmp_path, encoding):
    flags = {"per_tensor_weights": False, "symmetric_activations": True}
    plan = {
        "format": "quantkit-plan",
        "version": 1,
        "comment": "A key of the user's own.",
        "model": "0",
        "recipe": " INT8",
        "effort": "Fast ",
        "integer_only": False,
        "from_budget": False,
        "methods": ["Equalization"],
        "ranges": "Least-Error",
        "tensor_ranges": {},
        "widened": [],
        "wide_layers": [],
        "rules": {"head": {"origin": "rule 1", "range": [0, 6], **flags}},
        "layers": [{"name": "größe", "precision": "Float ", "reason": None}],
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan, ensure_ascii=False), encoding)
    saved = load_plan(tmp_path / "plan.json")
    assert (saved.precision, saved.effort) == (INT8, "fast")
    assert saved.choices.precisions == {("größe", ""): FLOAT}
    assert saved.rules["head"].output_range == (0.0, 6.0)
