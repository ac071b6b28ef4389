"""The errors of a runtime that fails, or is not installed."""

from importlib.util import find_spec

from quantkit.errors import QuantkitError
from quantkit.escaping import printable

# By extra: the module that it installs, and the product's name.
_EXTRAS = {"micro": ("tflite_micro", "TFLite Micro"), "ethos-u": ("ethosu", "Arm's Vela compiler")}


class RuntimeFailure(QuantkitError):
    """A runtime refused a file, failed while running it, or crashed."""


def require_extra(extra: str) -> None:
    module, product = _EXTRAS[extra]
    if find_spec(module) is None:
        raise QuantkitError(
            f"This target needs {product}, which is not installed. "
            f'Install the "{extra}" extra: in quantkit\'s folder, run pip install ".[{extra}]".'
        )


def one_line(text: str) -> str:
    """A runtime's messages quote names from the model, which must not steer a terminal."""
    return printable(" ".join(text.split()))
