"""Choose a column for each row, such that the prices are low and the sizes fit in a room."""

import numpy as np

from quantkit.ir import Array

# Choices whose sizes differ by less than one part in so many of the room count as equally large.
_STEPS = 1 << 14


def cheapest(price: Array, size: Array, room: float) -> tuple[int, ...]:
    """Shrinks whichever row costs least for each byte. If nothing fits, the smallest."""
    rows = np.arange(len(price))
    columns = price.argmin(1)
    while (excess := size[rows, columns].sum() - room) > 0:
        saved = np.minimum(size[rows, columns][:, None] - size, excess)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.where(saved > 0, (price - price[rows, columns][:, None]) / saved, np.inf)
        if not np.isfinite(rate.min()):
            break
        row, column = np.unravel_index(rate.argmin(), rate.shape)
        columns[row] = column
    return tuple(columns.tolist())


def cheapest_exactly(price: Array, size: Array, room: float) -> tuple[int, ...]:
    """Slower than `cheapest`, which leaves room unused where one row is a large part of it."""
    greedy, rows = cheapest(price, size, room), np.arange(len(price))
    if not np.isfinite(room) or size[rows, greedy].sum() > room:
        return greedy
    sizes, prices, history = np.zeros(1), np.zeros(1), []
    for row in rows:
        sizes, prices = (sizes[:, None] + size[row]).ravel(), (prices[:, None] + price[row]).ravel()
        order = np.lexsort((prices, sizes // (room / _STEPS)))
        order = order[sizes[order] <= room]
        # A partial choice is kept only if it is cheaper than every smaller one.
        least_before = np.minimum.accumulate(np.append(np.inf, prices[order]))[:-1]
        kept = order[prices[order] < least_before]
        sizes, prices = sizes[kept], prices[kept]
        history.append(kept)
    if not prices.size or prices[-1] >= price[rows, greedy].sum():
        return greedy
    columns, at = [], len(prices) - 1
    for kept in reversed(history):
        at, column = divmod(int(kept[at]), price.shape[1])
        columns.append(column)
    return tuple(reversed(columns))
