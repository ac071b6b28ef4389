"""The statistics of a whole model."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.archive import read_archive, write_archive
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.calibrator.statistics.tensor import TensorStatistics, flatten, unflatten
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Model

Tensors = Mapping[str, TensorStatistics]
# By a sample's index, the values of some tensors, by name.
Kept = Mapping[int, Mapping[str, Array]]
# The numbers of nested IF arms, from the outside in.
Route = tuple[int, ...]


class Peak(NamedTuple):
    """A tensor's largest magnitude, and the index of the sample that gave it."""

    magnitude: float
    sample: int


class UnknownTensorError(QuantkitError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class ArmTrial:
    """What was seen when an IF arm was run although no sample took it."""

    label: str
    # The tensors that the arm's results can reach.
    dependents: frozenset[str]
    tensors: Tensors
    # Why it could not be tried; empty if it could.
    obstacle: str = ""

    def merge(self, other: "ArmTrial") -> "ArmTrial":
        if obstacle := self.obstacle or other.obstacle:
            return replace(self, tensors={}, obstacle=obstacle)
        return replace(self, tensors=_merged(self.tensors, other.tensors))

    def warning(self) -> str:
        if self.obstacle:
            return (
                f"No sample took {self.label}, and it cannot be calibrated without one:"
                f" {self.obstacle}. It stays in float, as does all that depends on it."
                " Add samples that take it."
            )
        return (
            f"No sample took {self.label}. It was calibrated on the operands that the IF did see,"
            " which may not be typical of it. Add samples that take it."
        )


class Statistics(Mapping[str, TensorStatistics]):
    """What each float activation of one model held, by tensor name.

    Make them with a `Calibrator`, or `load` them. A tensor that was never observed is absent.
    """

    def __init__(
        self,
        model_fingerprint: str,
        sample_count: int,
        observed: Tensors,
        arms_taken: frozenset[int],
        trials: Mapping[Route, ArmTrial],
        peaks: Mapping[str, Peak] | None = None,
        kept: Kept | None = None,
    ) -> None:
        # They mean something only beside the data, so they are neither stored nor compared.
        self._peaks, self._kept = peaks or {}, kept or {}
        self._fingerprint, self._sample_count = model_fingerprint, sample_count
        self._observed, self._arms_taken = dict(sorted(observed.items())), arms_taken
        # Trials are kept apart until they are read, as another shard may yet take the arm.
        failed = {route for route, trial in trials.items() if trial.obstacle}
        self._trials = {
            route: trials[route]
            for route in sorted(trials)
            if arms_taken.isdisjoint(route)
            and failed.isdisjoint(route[:depth] for depth in range(len(route)))
        }

    @property
    def sample_count(self) -> int:
        return self._sample_count

    @property
    def warnings(self) -> list[str]:
        """What the samples did not cover."""
        return list(dict.fromkeys(trial.warning() for trial in self._trials.values()))

    @cached_property
    def _tensors(self) -> Tensors:
        tensors: Tensors = self._observed
        unknown: set[str] = set()
        for trial in self._trials.values():
            tensors = _merged(tensors, trial.tensors)
            unknown |= trial.dependents if trial.obstacle else set()
        return {name: tensor for name, tensor in tensors.items() if name not in unknown}

    def __getitem__(self, name: str) -> TensorStatistics:
        if name in self._tensors:
            return self._tensors[name]
        if any(name in trial.dependents for trial in self._trials.values()):
            hint = "It depends on an IF arm that no sample took: see `warnings`."
        elif similar := self._similar(str(name)):
            hint = f"Did you mean {' or '.join(map(repr, similar))}?"
        else:
            hint = "Only float activations that were computed have any: `list(stats)` names them."
        raise UnknownTensorError(f"There are no statistics for {name!r}. {hint}")

    def _similar(self, name: str) -> list[str]:
        holding = [known for known in self if name.lower() in known.lower()]
        return holding[:3] or difflib.get_close_matches(name, list(self))

    # These two spare the search for similar names.
    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def get(self, name: str, default: Any = None) -> Any:
        return self._tensors.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Statistics):
            return NotImplemented
        fields = ("_fingerprint", "_sample_count", "_observed", "_arms_taken", "_trials")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def __repr__(self) -> str:
        return f"<Statistics of {len(self)} tensors over {self.sample_count} samples>"

    def check_matches(self, model: Model) -> None:
        """Raise unless these are the statistics of `model`."""
        if fingerprint(model) != self._fingerprint:
            raise QuantkitError(
                "The statistics come from another model: its weights, ops, signatures or input"
                " shapes differ. Calibrate this model, loaded with the same options: --outputs,"
                " --split-outputs and --fold-normalization are among them."
                + model.correction_notice()
            )

    def merge(self, other: "Statistics") -> "Statistics":
        """New statistics over the samples of both. The order of merging makes no difference."""
        if not isinstance(other, Statistics):
            raise QuantkitError(f"Statistics merge with Statistics, not {type(other).__name__}.")
        if other._fingerprint != self._fingerprint:
            raise QuantkitError(
                "Cannot merge statistics that come from another model. Calibrate both parts on"
                " the same model, loaded with the same options."
            )
        return Statistics(
            self._fingerprint,
            self.sample_count + other.sample_count,
            _merged(self._observed, other._observed),
            self._arms_taken | other._arms_taken,
            _merged(self._trials, other._trials),
            {**self._peaks, **{n: max(p, self._peaks.get(n, p)) for n, p in other._peaks.items()}},
            {**self._kept, **other._kept},
        )

    def save(self, path: str | PathLike[str]) -> None:
        write_archive(Path(path), "statistics", encode(self))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Statistics":
        remedy = "Make one with `quantkit calibrate`."
        return read_archive(Path(path), "statistics", decode, remedy)


def peaks_of(stats: Statistics) -> Mapping[str, Peak]:
    """Empty for statistics that were loaded."""
    return stats._peaks


def kept_of(stats: Statistics) -> Kept:
    """Empty unless calibration was asked to keep some tensors."""
    return stats._kept


def _merged(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any]:
    both = {key: first[key].merge(second[key]) for key in first if key in second}
    return dict(sorted({**first, **second, **both}.items()))


def encode(stats: Statistics) -> dict[str, Any]:
    def listed(tensors: Tensors) -> list[Any]:
        return [[name, *flatten(tensors[name])] for name in sorted(tensors)]

    return {
        "model": stats._fingerprint,
        "samples": stats.sample_count,
        "tensors": listed(stats._observed),
        "arms_taken": sorted(stats._arms_taken),
        "trials": [
            [route, t.label, sorted(t.dependents), listed(t.tensors), t.obstacle]
            for route, t in stats._trials.items()
        ],
    }


def encode_beside_data(stats: Statistics) -> dict[str, Any]:
    """For a checkpoint, which is tied to the data."""
    return encode(stats) | {
        "peaks": [[name, *peak] for name, peak in stats._peaks.items()],
        "kept": [[index, list(values.items())] for index, values in stats._kept.items()],
    }


def decode(content: dict[str, Any]) -> Statistics:
    def named(entries: list[Any]) -> Tensors:
        return {str(name): unflatten(facts, arrays) for name, facts, arrays in entries}

    trials = {
        tuple(map(int, route)): ArmTrial(
            str(label), frozenset(names), named(tensors), str(obstacle)
        )
        for route, label, names, tensors, obstacle in content["trials"]
    }
    model, samples = str(content["model"]), int(content["samples"])
    taken = frozenset(map(int, content["arms_taken"]))
    peaks = {name: Peak(float(size), int(at)) for name, size, at in content.get("peaks", ())}
    kept = {int(index): dict(values) for index, values in content.get("kept", ())}
    return Statistics(model, samples, named(content["tensors"]), taken, trials, peaks, kept)
