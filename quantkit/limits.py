"""The largest models that quantkit accepts. All are far above real use."""

from quantkit.errors import QuantkitError

MAX_MODEL_BYTES = 64 << 30
MAX_SUBGRAPHS = 10_000
MAX_TENSORS = 500_000
MAX_OPS = 250_000
MAX_RANK = 32
# The kernels count elements in an int32.
MAX_TENSOR_ELEMENTS = 2**31 - 1
# Of WHILE, IF and other ops that call a subgraph.
MAX_NESTING_DEPTH = 32
# With each subgraph counted once for every call of it.
MAX_EXPANDED_OPS = 2_000_000
# A Keras file's layer list, and a .tflite file's names, shapes and operand lists.
MAX_STRUCTURE_BYTES = 128 << 20


def enforce(source: object, what: str, found: int, limit: int) -> None:
    """Refuse `source`, a file, if it has more of something than `limit`."""
    if found > limit:
        raise QuantkitError(
            f"{source} has {found:,} {what}, past the limit of {limit:,}. "
            "If the file is not corrupt, split the model."
        )
