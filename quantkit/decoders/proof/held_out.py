"""Which text a decoder is fitted to, and which tokens it is scored on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.decoders.text import TextCodec, read_runs
from quantkit.ir import Array

_LONGEST_RUN = 512
_TOKENS_READ = {"fast": 8 << 10, "standard": 32 << 10, "max": 128 << 10}
_HELD_SHARE, _MOST_HELD = 1 / 8, 4096
# Each takes a call of `decode`.
_MOST_SCORED = 768
# A token to prefill, one to decode, and the one that follows it.
SHORTEST_SCORED_RUN = 3
# A token tells nothing new if it has come before after so many of the same tokens.
_SAME_LEAD = 15
_PASSAGE = (
    "The ferry leaves the harbour at seven each morning, unless the wind is too strong. Most of "
    "the passengers work in the town across the bay, and they know one another by sight. In winter "
    "they sit inside and drink tea, while in summer they stand at the rail and watch for seals. "
    "The crossing takes about forty minutes. A bridge was first proposed in 1962, but the water is "
    "deep and the money was never found. Last year the council asked the people of the island "
    "whether they still wanted one, and to its surprise, two out of three said that they did not. "
    "Some were afraid of the traffic, and others of what would happen to the price of houses. One "
    "woman, who has made the journey for thirty years, gave a simpler reason. It is the only time "
    "of the day, she said, when nobody can ask her to do anything. So the old boat is to be given "
    "a new engine and a coat of paint, and the timetable will stay as it is."
)


class ScoredRun(NamedTuple):
    tokens: Array
    # The places of the tokens whose prediction of the next is scored. Those before the first are
    # prefilled, and the rest are decoded.
    places: Array

    @property
    def prefilled(self) -> int:
        return int(self.places[0])


@dataclass(frozen=True)
class TextSplit:
    fit: list[Array]
    scored: list[ScoredRun]
    # There was no new text to hold out, so a passage of our own is scored.
    built_in: bool


def split_text(data: object, codec: TextCodec, context: int, effort: str) -> TextSplit:
    length = min(context, _LONGEST_RUN)
    runs = [] if data is None else read_runs(data, codec, length, _TOKENS_READ[effort])
    fit, hold = hold_out(runs)
    scored = scored_runs(hold, fit)
    return TextSplit(fit, scored or scored_runs(_passage_runs(codec, length), []), not scored)


def hold_out(runs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Those to fit to, and whole runs from all over the text that are none of them."""
    runs = list({run.tobytes(): run for run in runs}.values())
    if len(runs) == 1 and len(runs[0]) >= 2 * SHORTEST_SCORED_RUN:
        runs = np.array_split(runs[0], 2)
    usable = [at for at, run in enumerate(runs) if len(run) >= SHORTEST_SCORED_RUN]
    if len(runs) < 2 or not usable:
        return list(runs), []
    share = min(_HELD_SHARE, _MOST_HELD / sum(len(runs[at]) for at in usable))
    count = max(1, round(share * len(usable)))
    # The last run of a text is often a stub.
    held = {usable[(2 * n + 1) * (len(usable) - 1) // (2 * count)] for n in range(count)}
    return [run for at, run in enumerate(runs) if at not in held], [runs[at] for at in sorted(held)]


def scored_runs(runs: Sequence[Array], fit: Sequence[Array]) -> list[ScoredRun]:
    """The later half of what is new in each run, or less if that is too much.

    So a system prompt that all chats share is not scored, and nor is text that repeats itself.
    """
    seen, found = bytearray().join(run.tobytes() for run in fit), []
    for run in runs:
        new = []
        for place in range(len(run) - 1):
            if place and run[max(place - _SAME_LEAD, 0) : place + 1].tobytes() not in seen:
                new.append(place)
            seen += run[place].tobytes()
        found += [(run, np.array(new[len(new) // 2 :]))] if new else []
    share = min(1, _MOST_SCORED / max(sum(len(places) for _, places in found), 1))
    return [
        ScoredRun(run[: places[-1] + 2], places[-math.ceil(share * len(places)) :])
        for run, places in found
    ]


def _passage_runs(codec: TextCodec, length: int) -> list[Array]:
    # A tokenizer for another script may drop all of it.
    tokens = codec.encode(_PASSAGE) + [0] * SHORTEST_SCORED_RUN
    count = max(SHORTEST_SCORED_RUN, len(tokens) - SHORTEST_SCORED_RUN)
    return [np.array(tokens[: min(count, length)], np.int32)]
