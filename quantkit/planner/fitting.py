"""Round each layer's weights for the least error on real activations, first layer to last."""

import math
from collections.abc import Iterator

import numpy as np

from quantkit import progress
from quantkit.data import Dataset
from quantkit.ir import Array, Node
from quantkit.methods.compensation import Moments, round_compensating
from quantkit.plan import Plan
from quantkit.planner.choices import BIAS_CORRECTION, COMPENSATED_ROUNDING
from quantkit.planner.kernel import Kernel
from quantkit.planner.replay import Replay
from quantkit.planner.request import Request
from quantkit.planner.weights import Fitted, WeightEncoder, can_fit

# The covariance of a layer's inputs has the square of this many values.
_MOST_COLUMNS = 8192
_ROWS, _ROWS_FOR_DEPTHWISE = 24_000, 8_000
_VALUES_AT_ONCE = 1 << 24


def fit_weights(
    plan: Plan, encoder: WeightEncoder, request: Request, data: Dataset, independently: bool
) -> dict[Node, Fitted]:
    """Stores the weights of each layer that the samples reach, and returns them."""
    fitted: dict[Node, Fitted] = {}
    kernels = {node: kernel for node, kernel in encoder.kernels.items() if can_fit(kernel)}
    for graph in plan.model.graphs:
        wanted = kernels.keys() & set(graph.nodes)
        replay = Replay(plan, graph, wanted, request, data, independently) if wanted else None
        if replay is None or not replay.calls:
            continue
        for node in replay:
            if node in wanted:
                progress.report("Rounding weights", len(fitted), len(kernels))
                fitted[node] = _fit(kernels[node], encoder, replay, request.effort == "max")
                encoder.store(kernels[node], fitted[node])
    progress.report("Rounding weights", len(kernels), len(kernels))
    return fitted


def _fit(kernel: Kernel, encoder: WeightEncoder, replay: Replay, thorough: bool) -> Fitted:
    grouped = kernel.grouped
    weights = grouped.reshape(*grouped.shape[:2], -1)
    # Weights that several layers share cannot be bent to suit one of them.
    compensated = not encoder.is_shared(kernel) and weights.shape[2] <= _MOST_COLUMNS
    moments = Moments(weights, second_order=compensated)
    wanted = (_ROWS_FOR_DEPTHWISE if len(weights) > 1 else _ROWS) * (4 if thorough else 1)
    for exact, noisy in _batches(kernel, replay, wanted):
        moments.add(exact, noisy)
    if moments.count < 2 or not moments.is_finite():
        return encoder.nearest(kernel)
    if compensated:
        rounded = round_compensating(moments, encoder.grid(kernel), thorough)
    else:
        rounded = encoder.rounded_to_nearest(kernel)
    bias = kernel.bias + moments.mean_error(rounded.real().reshape(weights.shape))
    return Fitted(rounded, bias, (COMPENSATED_ROUNDING,) * compensated + (BIAS_CORRECTION,))


def _batches(kernel: Kernel, replay: Replay, wanted: int) -> Iterator[tuple[Array, Array]]:
    """About `wanted` input rows, the same ones from both networks, as (groups, rows, columns)."""
    generator, per_call = np.random.default_rng(0), math.ceil(wanted / replay.calls)
    groups, _, taps, inputs = kernel.grouped.shape
    window, batch, size = kernel.window, list[list[Array]](), 0
    calls = zip(replay.exact[kernel.source], replay.noisy(kernel.node, 0), strict=False)
    for number, pair in enumerate(calls, 1):
        views = [window.patches(x) if window else x.reshape(1, 1, -1, inputs) for x in pair]
        count = math.prod(views[0].shape[:3])
        chosen = np.sort(generator.choice(count, min(count, per_call), replace=False))
        batch.append([view[np.unravel_index(chosen, view.shape[:3])] for view in views])
        size += batch[-1][0].size
        if size and (size >= _VALUES_AT_ONCE or number == replay.calls):
            exact, noisy = (
                np.moveaxis(np.concatenate(rows).reshape(-1, taps, groups, inputs), 2, 0).reshape(
                    groups, -1, taps * inputs
                )
                for rows in zip(*batch, strict=True)
            )
            yield np.ascontiguousarray(exact), np.ascontiguousarray(noisy)
            batch, size = [], 0
