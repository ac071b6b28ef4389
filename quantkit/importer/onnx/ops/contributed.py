"""Schemas of the ops that ONNX Runtime's optimizer writes, which the standard does not define."""

from typing import Any

from onnx import helper
from onnx.defs import OpSchema

_SKIP_OUTPUTS = "output mean inv_std_var input_skip_bias_sum"


def _schema(domain: str, op: str, inputs: str, outputs: str, **defaults: Any) -> OpSchema:
    def formal(names: str) -> list[OpSchema.FormalParameter]:
        return [OpSchema.FormalParameter(name, "tensor(float)") for name in names.split()]

    attributes = [OpSchema.Attribute(n, helper.make_attribute(n, v)) for n, v in defaults.items()]
    return OpSchema(
        op, domain, 1, inputs=formal(inputs), outputs=formal(outputs), attributes=attributes
    )


CONTRIBUTED = {
    (schema.domain, schema.name): schema
    for schema in (
        _schema("com.microsoft", "QuantizeLinear", "x y_scale y_zero_point", "y", axis=1),
        _schema("com.microsoft", "DequantizeLinear", "x x_scale x_zero_point", "y", axis=1),
        _schema(
            "", "SimplifiedLayerNormalization", "X scale", "Y inv_std_var", axis=-1, epsilon=1e-5
        ),
        _schema(
            "com.microsoft",
            "SkipLayerNormalization",
            "input skip gamma beta bias",
            _SKIP_OUTPUTS,
            epsilon=1e-12,
        ),
        _schema(
            "com.microsoft",
            "SkipSimplifiedLayerNormalization",
            "input skip gamma bias",
            _SKIP_OUTPUTS,
            epsilon=1e-12,
        ),
    )
}
