"""A model's signatures as data sees them, and how names in data are matched to them."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from quantkit.data.caches import growing_axis
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.ir import Model, Signature
from quantkit.lists import first_names

LABEL = "label"
LABEL_NAMES = (LABEL, "labels", "image/class/label")
_MOST_LISTED = 12


@dataclass(frozen=True)
class SignatureInputs:
    """One signature. Its inputs are in the graph's order, which nameless arrays follow."""

    key: str
    inputs: tuple[Input, ...]
    # Whether an unknown first size is a batch, whose rows do not affect each other.
    batched: bool

    @property
    def required(self) -> tuple[Input, ...]:
        return tuple(spec for spec in self.inputs if not spec.optional)


@dataclass(frozen=True)
class NameMatch:
    """The names under which data holds one signature's inputs and labels."""

    entry: SignatureInputs
    keys: dict[Input, str]
    label: str | None


@dataclass(frozen=True)
class Interface:
    entries: tuple[SignatureInputs, ...]
    # An input's name, or "label", to its name in the data.
    names: Mapping[str, str]

    @classmethod
    def of(cls, model: Model, names: Mapping[str, str], fed: Collection[str]) -> "Interface":
        # A signature without inputs, such as one that resets the state, takes no data.
        entries = tuple(_entry(s, fed) for s in model.signatures if s.inputs)
        if not entries:
            raise QuantkitError("The model has no inputs, so it takes no data. Leave the data out.")
        known = [spec.name for entry in entries for spec in entry.inputs]
        if unknown := [name for name in names if name not in (*known, LABEL)]:
            raise QuantkitError(
                f"A name in the data is given for {unknown[0]!r}, which is neither 'label' nor "
                f"one of the model's inputs: {listing(known)}."
            )
        return cls(entries, dict(names))

    def only(self, key: str, where: str) -> "Interface":
        entries = tuple(entry for entry in self.entries if entry.key == key)
        if not entries:
            keys = listing([entry.key for entry in self.entries])
            raise QuantkitError(f"Wrong signature in {where}: expected {keys}, found {key!r}.")
        return Interface(entries, self.names)

    def sole_input(self, data: str, what: str, takes: Callable[[Input], bool]) -> tuple[str, Input]:
        """The signature and input for nameless files: the first that takes only `what`."""
        for entry in self.entries:
            if len(entry.required) == 1 and takes(entry.required[0]):
                return entry.key, entry.required[0]
        inputs = ", ".join(str(spec) for entry in self.entries for spec in entry.required)
        raise QuantkitError(
            f"{data} need a model whose one input is {what}, in a batch of 1 or of any size, and "
            f"this one takes {inputs or 'nothing'}. Prepare its inputs yourself, in a .npz file."
        )

    def match(self, found: Sequence[str], where: str) -> list[NameMatch]:
        """Every signature whose inputs are all among the names found. Other names are ignored."""
        matches = []
        for entry in self.entries:
            keys = self._keys(entry, found)
            if keys and all(spec in keys for spec in entry.required):
                label = self.label(entry, found, keys.values(), where)
                matches.append(NameMatch(entry, keys, label))
            elif any(name.startswith(f"{entry.key}/") for name in found):
                raise self._wrong_names(found, where)
        if not matches:
            raise self._wrong_names(found, where)
        return matches

    def wanted(self, found: Sequence[str], where: str) -> set[str]:
        """The names that hold inputs or labels. Data often carries others, such as captions."""
        matches = self.match(found, where)
        return {key for match in matches for key in (*match.keys.values(), match.label) if key}

    def label(
        self, entry: SignatureInputs, found: Sequence[str], taken: Collection[str], where: str
    ) -> str | None:
        given = self.names.get(LABEL)
        free = [name for name in found if name not in taken]
        label = _find(entry, [given] if given else LABEL_NAMES, free)
        if given and label is None:
            raise QuantkitError(
                f"Wrong name for the labels in {where}: expected {given!r}, found {listing(found)}."
            )
        return label

    def _keys(self, entry: SignatureInputs, found: Sequence[str]) -> dict[Input, str]:
        nameless = [name for name in found if re.fullmatch(r"arr_\d+", name)]
        keys = {}
        for spec in entry.inputs:
            given = self.names.get(spec.name)
            # A name that is exactly another input's is never a loose spelling of this one.
            others = {other.name for other in entry.inputs} - {given or spec.name}
            free = found if given else [name for name in found if name not in others]
            if key := _find(entry, [given] if given else [spec.name, spec.tensor], free):
                keys[spec] = key
        for specs in (entry.required, entry.inputs):
            if not keys and len(nameless) == len(specs):
                return dict(zip(specs, sorted(nameless, key=lambda n: int(n[4:])), strict=True))
        return keys

    def _wrong_names(self, found: Sequence[str], where: str) -> QuantkitError:
        several = len(self.entries) > 1
        expected = [
            (f"{entry.key}/" if several else "") + self.names.get(spec.name, spec.name)
            for entry in self.entries
            for spec in entry.required
        ]
        return QuantkitError(
            f"Wrong names in {where}: expected {listing(expected)}, found {listing(found)}. "
            "Name the data after the model's inputs, or map it with --data-name INPUT=NAME."
        )


def positional_name(position: int) -> str:
    """What numpy calls an array that was saved without a name."""
    return f"arr_{position}"


def listing(names: Sequence[str]) -> str:
    return first_names((name[:80] for name in names), _MOST_LISTED) or "nothing"


def _find(entry: SignatureInputs, wanted: Sequence[str], found: Sequence[str]) -> str | None:
    candidates = [f"{entry.key}/{name}" for name in wanted] + list(wanted)
    for name in candidates:
        if name in found:
            return name
    for name in candidates:
        alike = [other for other in found if _plain(other, entry) == _plain(name, entry)]
        if len(alike) == 1:
            return alike[0]
    return None


def _plain(name: str, entry: SignatureInputs) -> str:
    """Lowering turns "x" into "serving_default_x:0"."""
    return name.strip().removeprefix(f"{entry.key}_").removesuffix(":0").casefold()


def _entry(signature: Signature, fed: Collection[str]) -> SignatureInputs:
    tensors = sorted(signature.input_tensors().items(), key=lambda item: signature.inputs[item[0]])
    inputs = tuple(
        Input(name, tensor.dtype, tensor.shape, tensor.name, name in fed, growing_axis(tensor))
        for name, tensor in tensors
    )
    outputs = signature.output_tensors().values()
    batched = all(tensor.shape and tensor.shape[0] < 0 for tensor in outputs)
    return SignatureInputs(signature.key, inputs, batched)
