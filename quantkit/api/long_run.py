"""Where a long run does its work, and how it resumes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from quantkit import journal
from quantkit.api.outputs import check_outputs
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.data import Dataset
from quantkit.errors import QuantkitError
from quantkit.execution.cluster import check_cluster, on_cluster
from quantkit.ir import Model


@dataclass(frozen=True)
class LongRun:
    workers: int | None
    scheduler: str | None
    checkpoint: Path | None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, workers: int | None, scheduler: str | None, checkpoint: object, inputs: Iterable[Path]
    ) -> "LongRun":
        check_cluster(workers, scheduler)
        if checkpoint is None:
            return cls(workers, scheduler, None)
        if not isinstance(checkpoint, str | PathLike):
            raise QuantkitError(f"The checkpoint must be a path, not {type(checkpoint).__name__}.")
        check_outputs([Path(checkpoint)], inputs)
        return cls(workers, scheduler, Path(checkpoint))

    @contextmanager
    def working(self, identity: Callable[[], Mapping[str, str]]) -> Iterator[None]:
        """`identity` gives what a checkpoint must share with this run, by the name of each."""

        def job() -> dict[str, str]:
            return {"release of quantkit": version("quantkit"), **identity()}

        with (
            journal.keeping(self.checkpoint, job),
            on_cluster(self.workers, self.scheduler) as cluster,
        ):
            yield
        if cluster and not cluster.was_used:
            self.notes.append("No Dask cluster was used, since there was nothing to share out.")

    def finish(self, saved: Iterable[Path]) -> None:
        """Only a result that is saved makes the checkpoint needless."""
        if self.checkpoint and self.checkpoint.resolve() not in map(Path.resolve, saved):
            self.checkpoint.unlink(missing_ok=True)


def identity_of(model: Model, data: Dataset | None) -> dict[str, str]:
    return {
        "model": fingerprint(model),
        "data": data.fingerprint() if data else "",
        "state pairs": repr(sorted(model.state_pairs.items())),
    }
