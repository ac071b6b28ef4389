"""Recipes: a precision for the whole model, and rules that set some layers apart."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node
from quantkit.ir.names import joined_names
from quantkit.ir.running import M
from quantkit.ir.schema import OP_CODES
from quantkit.ops import WEIGHTS
from quantkit.planner.stored.selection import descendants, named
from quantkit.precision import PRECISIONS, Precision
from quantkit.working.request import LayerRule

VERSION = 1
MAX_RECIPE_BYTES = 1 << 20

_SELECTORS = ("layer", "op", "descendants_of")
_KINDS = ("values", "logits", "probabilities")
_SETTINGS = ("precision", "range", "per_tensor_weights", "symmetric_activations")


@dataclass(frozen=True)
class Rule:
    """Picks the layers that pass all of its selectors. Any entry of a selector will do."""

    setting: LayerRule
    layer: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    descendants_of: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    source: str
    # None leaves the choice to the caller's default.
    precision: Precision | None
    rules: tuple[Rule, ...] = ()
    outputs: Mapping[str, str] = field(default_factory=dict)


def load_recipe(name_or_file: str | PathLike[str]) -> Recipe:
    """A built-in recipe by name, or a recipe file."""
    name = fspath(name_or_file)
    if isinstance(name_or_file, str) and name.lower() in PRECISIONS:
        return Recipe(name, PRECISIONS[name.lower()])
    document = _read(Path(name))
    try:
        return _parse(name, document)
    except QuantkitError as error:
        raise QuantkitError(f"Recipe {name}: {error}") from None
    except ValueError as error:
        raise QuantkitError(f"Recipe {name}: {error}.") from None


def resolve_rules(recipe: Recipe, model: Model, precision: Precision) -> dict[str, LayerRule]:
    """The last rule that matches each layer, by node name. `precision` is the whole model's."""
    resolved: dict[str, LayerRule] = {}
    for rule in recipe.rules:
        nodes = _select(rule, model)
        if fault := _fault(rule, nodes, model, precision):
            raise QuantkitError(f"Recipe {recipe.source}: {rule.setting.origin} {fault}")
        resolved.update({node.name: rule.setting for node in model.nodes() if node in nodes})
    return resolved


def rule_text(layer_name: str, precision: str = "float", among: Iterable[str] = ()) -> str:
    """A rule for one layer, to paste. Given the model's layer names, it may use a shorter name."""
    first = joined_names(layer_name)[0]
    others = [name for name in among if name != layer_name]
    unique = bool(first and others) and not any(first in name for name in others)
    literal = re.sub(r"[*?\[]", r"[\g<0>]", first if unique else layer_name)
    glob = "".join(char if char.isprintable() else "?" for char in literal)
    return f'[[rule]]\nlayer = {json.dumps(glob, ensure_ascii=False)}\nprecision = "{precision}"\n'


def recipe_text(recipe_name: str, rules: Iterable[str]) -> str:
    """A whole recipe file around some `rule_text`s."""
    return "\n".join([f'version = {VERSION}\nrecipe = "{recipe_name}"\n', *rules])


def _read(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise QuantkitError(
                f"There is no recipe or recipe file called {path}.{_hint(str(path), PRECISIONS)} "
                f"The recipes are {', '.join(PRECISIONS)}."
            )
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise QuantkitError(f"Recipe {path} is over 1 MiB. Is it really a recipe file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise QuantkitError(f"Cannot read recipe {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise QuantkitError(f"Recipe {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise QuantkitError(f"Recipe {path} is not valid TOML: {error}.") from error


def _parse(source: str, document: dict[str, Any]) -> Recipe:
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise QuantkitError(f"it must start with `version = {VERSION}`.")
    if version > VERSION:
        raise QuantkitError(
            f"it has version {version}, and this quantkit reads up to {VERSION}. Upgrade quantkit."
        )
    _check_keys(document, ("version", "recipe", "rule", "outputs"), "the top of the file")
    tables = document.get("rule", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise QuantkitError("start each rule with [[rule]], in double brackets.")
    rules = tuple(_parse_rule(table, f"rule {n}") for n, table in enumerate(tables, 1))
    return Recipe(source, _precision(document, "recipe", "the file"), rules, output_kinds(document))


def output_kinds(document: Mapping[str, Any]) -> dict[str, str]:
    """What the `outputs` table of a recipe or a plan says that each output is."""
    table = document.get("outputs", {})
    if not isinstance(table, dict):
        raise ValueError('`outputs` must be a table, with entries such as y = "logits"')
    kinds = {name: str(table.get(name)).lower() for name in table}
    for name, kind in kinds.items():
        if kind not in _KINDS:
            raise ValueError(
                f"the output {name!r} must be one of {', '.join(_KINDS)}, not {kind!r}"
            )
    return kinds


def with_output_kinds(model: M, kinds: Mapping[str, str], source: object) -> M:
    names = [name for signature in model.signatures for name in signature.outputs]
    for name in kinds:
        if name not in names:
            raise QuantkitError(
                f"{source} says what the output {name!r} is, and the model's outputs are "
                f"{names}.{_hint(name, names)}"
            )
    for signature in model.signatures:
        for name, tensor in signature.output_tensors().items():
            single = tensor.shape is not None and tensor.shape[-1:] in ((), (1,))
            if single and kinds.get(name, "values") != "values":
                raise QuantkitError(
                    f"{source} says that the output {name!r} holds {kinds[name]}, which takes two "
                    'or more classes along its last axis. Call a single score "values".'
                )
    return replace(model, output_kinds=kinds)


def _parse_rule(table: dict[str, Any], where: str) -> Rule:
    _check_keys(table, _SELECTORS + _SETTINGS, where)
    for keys in (_SELECTORS, _SETTINGS):
        if table.keys().isdisjoint(keys):
            raise QuantkitError(f"{where} needs at least one of {', '.join(keys)}.")
    layer, ops, ancestors = (_strings(table, key, where) for key in _SELECTORS)
    ops = tuple(op.upper() for op in ops)
    for op in ops:
        if op not in OP_CODES:
            raise QuantkitError(f"in {where}, {op!r} is not a TFLite op.{_hint(op, OP_CODES)}")
    picks = [*(f'"{glob}"' for glob in layer), *ops, *(f'after "{glob}"' for glob in ancestors)]
    setting = LayerRule(
        origin=f"{where} ({', '.join(picks)})",
        precision=_precision(table, "precision", where),
        output_range=_range(table.get("range"), where),
        per_tensor_weights=_flag(table, "per_tensor_weights", where),
        symmetric_activations=_flag(table, "symmetric_activations", where),
    )
    return Rule(setting, layer, ops, ancestors)


def _check_keys(table: Mapping[str, Any], known: tuple[str, ...], where: str) -> None:
    for key in table:
        if key not in known:
            raise QuantkitError(
                f"{where} has the unknown key {key!r}.{_hint(key, known)} "
                f"Its keys are {', '.join(known)}."
            )


def _strings(table: Mapping[str, Any], key: str, where: str) -> tuple[str, ...]:
    if key not in table:
        return ()
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not values or not all(isinstance(value, str) and value for value in values):
        raise QuantkitError(f"in {where}, `{key}` must be a name in quotes, or a list of them.")
    return tuple(values)


def _precision(table: Mapping[str, Any], key: str, where: str) -> Precision | None:
    if key not in table:
        return None
    if (name := str(table[key]).lower()) not in PRECISIONS:
        raise QuantkitError(
            f"in {where}, `{key}` is {table[key]!r}. Use one of {', '.join(PRECISIONS)}."
        )
    return PRECISIONS[name]


def as_range(value: Any) -> tuple[float, float] | None:
    """None unless it is two float32 numbers, in order."""
    match value:
        case [int() | float() as low, int() | float() as high] if -1e38 < low < high < 1e38:
            return float(low), float(high)
    return None


def _range(value: Any, where: str) -> tuple[float, float] | None:
    if (interval := as_range(value)) or value is None:
        return interval
    raise QuantkitError(f"in {where}, `range` must be [low, high]: two float32 numbers, in order.")


def _flag(table: Mapping[str, Any], key: str, where: str) -> bool:
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise QuantkitError(f"in {where}, `{key}` must be true or false, without quotes.")
    return value


def _select(rule: Rule, model: Model) -> set[Node]:
    nodes = {node for node in model.nodes() if not rule.op or node.op in rule.op}
    if rule.layer:
        nodes &= named(model.nodes(), rule.layer)
    if rule.descendants_of:
        nodes &= descendants(model, named(model.nodes(), rule.descendants_of))
    return nodes


def _fault(rule: Rule, nodes: set[Node], model: Model, default: Precision) -> str:
    """Why a rule would be ignored, in whole or in part; empty if it applies."""
    for glob in (*rule.layer, *rule.descendants_of):
        if not named(model.nodes(), [glob]):
            steps = {
                step for node in model.nodes() for name in node.sources for step in name.split("/")
            }
            return (
                f"matches no layer called {glob!r}.{_hint(glob, sorted(steps))} "
                "`quantkit inspect MODEL` lists the layers' names."
            )
    if not nodes:
        return "matches no layer. `quantkit inspect MODEL` lists the layers and their ops."
    setting = rule.setting
    precision = setting.precision or default
    if (setting.output_range or setting.symmetric_activations) and not precision.static:
        return f"is about activation ranges, which {precision.name} lacks. Give it a `precision`."
    if setting.per_tensor_weights and not any(node.op in WEIGHTS for node in nodes):
        return "asks for per-tensor weights, but none of its layers has weights."
    return ""


def _hint(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
