"""Plans as JSON: the decisions, from which the same samples give the same file again."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.calibrator.fingerprint import fingerprint
from quantkit.errors import QuantkitError
from quantkit.exporter.releases.history import KNOWN
from quantkit.ir import Model
from quantkit.ir.edges import Edges, Normalization
from quantkit.lists import first_names
from quantkit.mathematics.ranges import MIN_MAX, RANGE_METHODS
from quantkit.methods import METHODS, methods_named
from quantkit.plan import Plan
from quantkit.planner.choices import Choices, LayerKey
from quantkit.planner.prepare import FUSION_NAMES
from quantkit.planner.stored.recipes import as_range, output_kinds
from quantkit.precision import PRECISIONS, Precision
from quantkit.targets.costs import DENSE_FORMS, dense_form_of
from quantkit.targets.older import OlderTarget
from quantkit.working.request import LayerRule, Request

FORMAT, VERSION = "quantkit-plan", 1
_LARGEST_FILE = 64 << 20
_RANGES = (MIN_MAX, *RANGE_METHODS)
_MOST_NAMED = 5


@dataclass(frozen=True)
class SavedPlan:
    path: Path
    model: str
    precision: Precision
    effort: str
    integer_only: bool
    # A budget holds more samples out, and the same file needs the same ones.
    from_budget: bool
    # The default puts few samples in an order of its own, and the same file needs that order.
    from_default: bool
    rules: Mapping[str, LayerRule]
    for_speed: Mapping[str, Precision]
    choices: Choices
    outputs: Mapping[str, str]
    edges: Edges
    per_tensor: bool
    oldest_runtime: str | None
    # Which 4-bit convolutions may be written as a FULLY_CONNECTED.
    dense_convolutions: str
    unread_keys: Sequence[str] = ()

    def applied_to(self, model: Model, request: Request) -> Request:
        if fingerprint(model) != self.model:
            if model.edges != self.edges:
                raise QuantkitError(
                    f"{self.path} is a plan for other inputs or outputs. Its options for them are "
                    f"{self.edges}, and these are {model.edges}. Leave them to the plan, or make "
                    "a new one."
                )
            raise QuantkitError(
                f"{self.path} is a plan for another model: its weights, ops or shapes differ. "
                "Load the model with the same options and target, or make a new plan."
                + model.correction_notice()
            )
        return replace(
            request,
            target=request.target.with_dense_form(self.dense_convolutions),
            precision=self.precision,
            effort=self.effort,
            integer_only=self.integer_only or request.integer_only,
            per_tensor=self.per_tensor or request.per_tensor,
            chooses=self.from_default,
            from_budget=self.from_budget,
            rules=self.rules,
            for_speed=self.for_speed,
        )

    def warnings(self, imported: Model, planned: Model) -> list[str]:
        """For whatever in the file had no effect, since nothing goes by that name."""
        models = imported, planned
        layers = {node.name for model in models for node in model.nodes()}
        tensors = {tensor.name for model in models for tensor in model.tensors()}
        fitting = (m.name for m in methods_named(self.choices.methods) if m.vary or m.refine)
        ignored = {
            "keys that quantkit does not know": set(self.unread_keys),
            "tensor_ranges for no tensor": self.choices.tensor_ranges.keys() - tensors,
            "wide_layers that are no layer": self.choices.wide_layers - layers,
            "for_speed entries for no layer": self.for_speed.keys() - layers,
            "methods that need compensated-rounding": set(
                () if self.choices.needs_samples else fitting
            ),
            "rules for no layer": self.rules.keys() - layers,
        }
        return [
            f"The plan {self.path} has {what}, which were ignored: "
            f"{first_names(sorted(names), _MOST_NAMED)}."
            for what, names in ignored.items()
            if names
        ]


class _Table(dict[str, Any]):
    """A JSON object that knows which of its keys the parser has not asked for."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__(items)
        self.unread = set(items)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)


def describe(
    model: Model, request: Request, choices: Choices, plan: Plan, from_budget: bool
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": fingerprint(model),
        "recipe": request.precision.name,
        "effort": request.effort,
        "integer_only": request.integer_only,
        "from_budget": from_budget,
        "from_default": request.chooses,
        "outputs": dict(model.output_kinds),
        **_optional_entries(model.edges, request, plan),
        "fusions": list(choices.fusions),
        "methods": [method for method in METHODS if method in choices.methods],
        "ranges": choices.ranges,
        "tensor_ranges": dict(choices.tensor_ranges),
        "widened": sorted(choices.widened),
        "wide_layers": sorted(choices.wide_layers),
        "for_speed": {name: precision.name for name, precision in request.for_speed.items()},
        "rules": {
            name: {
                "origin": rule.origin,
                "precision": rule.precision and rule.precision.name,
                "range": rule.output_range,
                "per_tensor_weights": rule.per_tensor_weights,
                "symmetric_activations": rule.symmetric_activations,
            }
            for name, rule in request.rules.items()
        },
        "layers": [
            {"name": x.name, "op": x.op, "precision": x.precision.name, "reason": x.reason}
            for x in plan.layers.values()
            # How a variable is stored follows from the ops around it.
            if x.op != "READ_VARIABLE"
        ],
    }


def _optional_entries(edges: Edges, request: Request, plan: Plan) -> dict[str, Any]:
    """Only those that are set."""
    target = request.target
    entries = {
        "end_at": list(edges.outputs),
        "split_outputs": edges.split_outputs,
        "fold_normalization": edges.folded and vars(edges.folded),
        "per_tensor": request.per_tensor,
        "oldest_runtime": isinstance(target, OlderTarget) and target.oldest.name,
        "dense_convolutions": plan.as_dense and dense_form_of(plan.as_dense),
    }
    return {key: value for key, value in entries.items() if value}


def save_plan(plan: Plan, path: Path) -> None:
    path.write_text(json.dumps(plan.saved(), indent=1) + "\n", encoding="utf-8")


def load_plan(path: Path) -> SavedPlan:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        return _parse(path, json.loads(path.read_bytes(), object_hook=_Table))
    except OSError as error:
        raise QuantkitError(f"Cannot read the plan {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise QuantkitError(
            f"Cannot use the plan {path}: {error}. Mend it, or write it again with --save-plan."
        ) from error


def _parse(path: Path, document: Any) -> SavedPlan:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not a quantkit plan")
    if (version := _field(document, "version", int)) != VERSION:
        raise QuantkitError(
            f"{path} is a plan of format version {version}, and this quantkit reads version "
            f"{VERSION}. Upgrade quantkit."
        )
    layers = _field(document, "layers", list)
    # A plan with no such key names the layers of the model as it is imported.
    fusions = _optional(document, "fusions", list)
    for_speed = _optional(document, "for_speed", dict)
    choices = Choices(
        frozenset(_one_of(x, METHODS, "method") for x in _field(document, "methods", list)),
        _one_of(_field(document, "ranges", str), _RANGES, "range method"),
        {
            name: _one_of(method, _RANGES, "range method")
            for name, method in _field(document, "tensor_ranges", dict).items()
        },
        frozenset(map(str, _field(document, "widened", list))),
        frozenset(map(str, _field(document, "wide_layers", list))),
        _layer_precisions(layers),
        fusions=tuple(_one_of(name, FUSION_NAMES, "fusion") for name in fusions),
    )
    oldest = document.get("oldest_runtime")
    saved = SavedPlan(
        path,
        _field(document, "model", str),
        _precision(_field(document, "recipe", str)),
        _one_of(_field(document, "effort", str), ("fast", "standard", "max"), "effort"),
        _field(document, "integer_only", bool),
        _field(document, "from_budget", bool),
        _optional(document, "from_default", bool),
        {name: _rule(rule) for name, rule in _field(document, "rules", dict).items()},
        {name: _precision(precision) for name, precision in for_speed.items()},
        choices,
        output_kinds(document),
        _edges(document),
        _optional(document, "per_tensor", bool),
        None if oldest is None else _one_of(oldest, KNOWN, "oldest runtime"),
        _one_of(document.get("dense_convolutions", "none"), DENSE_FORMS, "dense form"),
    )
    return replace(saved, unread_keys=list(_unread_keys(document)))


def _edges(document: Any) -> Edges:
    names = _optional(document, "end_at", list)
    split = _optional(document, "split_outputs", bool)
    folded = document.get("fold_normalization")
    return Edges(tuple(map(str, names)), split, None if folded is None else _normalization(folded))


def _normalization(table: Any) -> Normalization:
    mean, std = _field(table, "mean", list), _field(table, "std", list)
    finite = all(isinstance(x, int | float) and math.isfinite(x) for x in (*mean, *std))
    if not (mean and std and finite and min(std) > 0):
        raise ValueError("'mean' and 'std' must be lists of numbers, with 'std' above 0")
    return Normalization(
        tuple(map(float, mean)), tuple(map(float, std)), _field(table, "bgr", bool)
    )


def _unread_keys(document: Any) -> Iterator[str]:
    yield from document.unread
    for rule in document["rules"].values():
        yield from (f"rules.{key}" for key in rule.unread)
    for layer in document["layers"]:
        # These two are written for people.
        yield from (f"layers.{key}" for key in layer.unread - {"op", "reason"})


def _layer_precisions(layers: list[Any]) -> dict[LayerKey, Precision]:
    """An entry's `op` counts only where it tells apart layers of one name."""
    counts = Counter(_field(layer, "name", str) for layer in layers)
    precisions = {}
    for layer in layers:
        precision = _precision(_field(layer, "precision", str))
        precisions[layer["name"], ""] = precision
        if counts[layer["name"]] > 1:
            precisions[layer["name"], str(layer.get("op"))] = precision
    return precisions


def _rule(table: Any) -> LayerRule:
    origin, given = _field(table, "origin", str), table.get("range")
    if not (interval := as_range(given)) and given is not None:
        raise ValueError(f"the range {given!r} is not [low, high]")
    return LayerRule(
        origin,
        None if table.get("precision") is None else _precision(table["precision"]),
        interval,
        _field(table, "per_tensor_weights", bool),
        _field(table, "symmetric_activations", bool),
    )


def _field(table: Any, key: str, kind: type) -> Any:
    if not isinstance(table, dict) or not isinstance(table.get(key), kind):
        raise ValueError(f"{key!r} is missing, or is not of type {kind.__name__}")
    return table[key]


def _optional(table: Any, key: str, kind: type) -> Any:
    """Empty, or false, if it is left out."""
    return _field(table, key, kind) if key in table else kind()


def _one_of(value: Any, known: Collection[str], what: str) -> str:
    name = str(value).strip().lower()
    if name not in known:
        raise ValueError(f"there is no {what} {value!r} (there are {', '.join(known)})")
    return name


def _precision(name: Any) -> Precision:
    return PRECISIONS[_one_of(name, PRECISIONS, "precision")]
