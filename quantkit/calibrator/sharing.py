"""Calibrate shards on a cluster."""

from collections.abc import Callable, Collection, Generator
from functools import partial
from typing import Any

from quantkit.calibrator.gathering.collector import Collector
from quantkit.calibrator.shards import shards
from quantkit.calibrator.statistics.model import Statistics
from quantkit.data import Dataset
from quantkit.execution.cluster import Cluster
from quantkit.ir import Array, Model

_QUEUED_PER_WORKER = 2


def calibrate_on_cluster(
    cluster: Cluster,
    model: Model,
    model_fingerprint: str,
    dataset: Dataset,
    done: Array,
    keep: Collection[str],
) -> Generator[tuple[Statistics, Array], None, None]:
    """The statistics and positions of each shard that is not done, exactly once."""
    waiting = shards(dataset, done, model.has_state(), cluster.size())[::-1]
    collector = partial(Collector, model, model_fingerprint, cluster.cores, keep)
    task = cluster.shared(partial(_calibrate_shard, collector))
    running: dict[Any, Array] = {}
    while waiting or running:
        room = _QUEUED_PER_WORKER * cluster.size()
        while waiting and len(running) < room:
            shard = waiting.pop()
            running[cluster.submit(task, *map(dataset.subset, shard))] = shard.positions
        for future in cluster.finished(list(running)):
            positions = running.pop(future)
            what = f"calibration samples {positions[0]} to {positions[-1]}"
            yield cluster.result(future, what), positions


def _calibrate_shard(
    new_collector: Callable[[], Collector], lead_in: Dataset, samples: Dataset
) -> Statistics:
    collector = new_collector()
    collector.replay(lead_in)
    collector.observe(samples)
    return collector.take()
