"""Give a model what only its user knows of how it is run: fed-back state and custom ops."""

import re
from collections.abc import Iterator, Mapping, Sequence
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
    pairs = named_pairs(model, model.state_pairs)
    return replace(model, state_pairs=pairs, custom_op_libraries=checked_libraries(libraries))


def checked_pairs(state_pairs: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(state_pairs, Mapping | None) or not all(
        isinstance(name, str) for pair in (state_pairs or {}).items() for name in pair
    ):
        raise QuantkitError("state_pairs maps outputs to inputs, as in {'h_out': 'h_in'}.")
    return dict(state_pairs or {})


def checked_libraries(libraries: Libraries) -> tuple[Path, ...]:
    given = [libraries] if isinstance(libraries, str | PathLike) else libraries or ()
    for path in map(Path, given):
        if not path.is_file():
            raise QuantkitError(f"There is no custom op library {path}. Check the path.")
    # Workers have a working folder of their own.
    return tuple(Path(path).absolute() for path in given)


def named_pairs(model: Model, pairs: Mapping[str, str]) -> dict[str, str]:
    """With each pattern replaced by the pairs that it matches. An output's own pair comes first."""
    inputs = [name for signature in model.signatures for name in signature.inputs]
    outputs = [name for signature in model.signatures for name in signature.outputs]
    named: dict[str, str] = {}
    for output, fed in pairs.items():
        if output in outputs and fed in inputs:
            named[output] = fed
        elif matched := {o: i for o, i in _matching(output, fed, outputs) if i in inputs}:
            named = matched | named
        else:
            problem = "must be OUTPUT=INPUT"
            if "*" in output + fed:
                problem = (
                    "matches nothing: each * of the input stands for the text that the same * "
                    "matched in the output"
                )
            raise QuantkitError(
                f"The state pair {output}={fed} {problem}. The model has outputs {outputs} and "
                f"inputs {inputs}."
            )
    return named


def _matching(output: str, fed: str, outputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The outputs that fit the pattern, each with the name that `fed` then stands for."""
    pattern, pieces = "(.*)".join(map(re.escape, output.split("*"))), fed.split("*")
    for name in outputs if output.count("*") == fed.count("*") else ():
        if match := re.fullmatch(pattern, name):
            yield name, "".join(map(str.__add__, pieces, (*match.groups(), "")))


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
