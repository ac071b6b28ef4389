"""Give a model what only its user knows of how it is run: fed-back state and custom ops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypeVar

from quantkit.errors import QuantkitError
from quantkit.ir.model import Model
from quantkit.ir.tensor import same_shape

M = TypeVar("M", bound=Model)
Libraries = Sequence[str | PathLike[str]]


def run_with(model: M, state_pairs: Mapping[str, str] | None, libraries: Libraries = ()) -> M:
    """The same graphs, in a model that carries both. Pairs that it does not have are refused."""
    model = model.feeding_back(checked_pairs(state_pairs))
    _check_pairs(model, model.state_pairs)
    return replace(model, custom_op_libraries=checked_libraries(libraries))


def checked_pairs(state_pairs: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(state_pairs, Mapping | None):
        raise QuantkitError("state_pairs maps outputs to inputs, as in {'h_out': 'h_in'}.")
    return dict(state_pairs or {})


def checked_libraries(libraries: Libraries) -> tuple[Path, ...]:
    given = [libraries] if isinstance(libraries, str | PathLike) else libraries or ()
    for path in map(Path, given):
        if not path.is_file():
            raise QuantkitError(f"There is no custom op library {path}. Check the path.")
    # Workers have a working folder of their own.
    return tuple(Path(path).absolute() for path in given)


def _check_pairs(model: Model, pairs: Mapping[str, str]) -> None:
    inputs = [name for signature in model.signatures for name in signature.inputs]
    outputs = [name for signature in model.signatures for name in signature.outputs]
    for output, fed in pairs.items():
        if output not in outputs or fed not in inputs:
            raise QuantkitError(
                f"The state pair {output}={fed} must be OUTPUT=INPUT. The model has outputs "
                f"{outputs} and inputs {inputs}."
            )


def check_state_fits(model: Model) -> None:
    """A file shares a scale between a pair's ends, so they must be one kind of value."""
    inputs = {n: t for s in model.signatures for n, t in s.input_tensors().items()}
    outputs = {n: t for s in model.signatures for n, t in s.output_tensors().items()}
    for output, fed in model.state_pairs.items():
        new, old = outputs[output], inputs[fed]
        if new.dtype != old.dtype or not same_shape(new, old):
            raise QuantkitError(
                f"The state pair {output}={fed} joins {new.dtype} {list(new.shape or ())} to "
                f"{old.dtype} {list(old.shape or ())}. Pair each output with the input it feeds."
            )
    if len(set(model.state_pairs.values())) < len(model.state_pairs):
        raise QuantkitError("Two state pairs feed the same input. Give each its own.")
