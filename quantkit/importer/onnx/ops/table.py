"""One ONNX node as its translator sees it, and the table of translators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx

from quantkit.importer.values.indexing import sizes_in
from quantkit.importer.values.scope import current
from quantkit.importer.values.value import WIDENED_TYPES, Unsupported, Value, held_as, static
from quantkit.ir import Array

Translator: TypeAlias = Callable[["OnnxCall"], Value | Sequence[Value]]
TRANSLATORS: dict[str, Translator] = {}
# What each translator refuses, in words, for the documentation.
LIMITS: dict[str, str] = {}


def translates(*ops: str, limits: str = "") -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(ops, translator))
        LIMITS.update(dict.fromkeys(ops, limits))
        return translator

    return register


def tensor_type(code: int) -> str:
    """The TFLite type for an ONNX element type."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported(f"element type {code} is not defined")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    if name in WIDENED_TYPES:
        current().shared.widened.add(name)
    return held_as(name)


@dataclass
class OnnxCall:
    """`call[i]` is an input. An attribute that no translator reads makes the node unsupported."""

    node: onnx.NodeProto
    schema: onnx.defs.OpSchema
    opset: int
    inputs: list[Value | None]
    # Translates a graph attribute, given its inputs, into the current scope.
    run_graph: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]
    _read: set[str] = field(default_factory=set)

    @property
    def op(self) -> str:
        return str(self.node.op_type)

    @property
    def operands(self) -> list[Value]:
        return [x for x in self.inputs if x is not None]

    def __getitem__(self, index: int) -> Value:
        value = self.optional(index)
        if value is None:
            raise Unsupported(f"input {self._input_name(index)} is missing")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def constant(self, index: int) -> Array:
        value = self[index]
        if value.data is None or not value.is_constant:
            raise Unsupported(f"input {self._input_name(index)} must be a constant")
        return value.data

    def attribute(self, name: str, default: Any = None) -> Any:
        """The node's value, else the schema's default, else `default`."""
        self._read.add(name)
        for attribute in self.node.attribute:
            if attribute.name == name:
                return _decoded(attribute)
        value = self._default(name)
        return default if value is None else value

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of some values; the first if this opset lacks it."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise Unsupported(f"{name}={value!r} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        """Accept attributes that have no effect on the result."""
        self._read.update(names)

    def integers(self, name: str, index: int) -> list[int] | None:
        """A list that older opsets hold in an attribute, and newer ones in an input."""
        if self.optional(index) is None:
            value = self.attribute(name)
            return None if value is None else list(value)
        if self[index].shape == (0,):
            return []
        if self[index].data is None:
            self.constant(index)
        return static(sizes_in(self[index]), f"input {self._input_name(index)}")

    def check_attributes_read(self) -> None:
        unread = [
            attribute.name
            for attribute in self.node.attribute
            if attribute.name not in self._read
            and _decoded(attribute) != self._default(attribute.name)
        ]
        if unread:
            raise Unsupported(f"attribute {', '.join(unread)} is not supported")

    def _default(self, name: str) -> Any:
        declared = self.schema.attributes.get(name)
        return (
            _decoded(declared.default_value) if declared and declared.default_value.type else None
        )

    def _input_name(self, index: int) -> str:
        formal = self.schema.inputs
        return repr(formal[index].name) if index < len(formal) else str(index)


def _decoded(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
