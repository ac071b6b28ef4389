"""Run samples in order, as an app would."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from quantkit.ir import Array


class Runner(Protocol):
    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]: ...

    def reset(self) -> None: ...

    def zeros(self, signature: str) -> dict[str, Array]: ...


class Step(Protocol):
    @property
    def signature(self) -> str: ...

    @property
    def feed(self) -> Mapping[str, Array]: ...

    @property
    def stream(self) -> int: ...


def run_stream(
    session: Runner, samples: Iterable[Step], state_pairs: Mapping[str, str] | None = None
) -> Iterator[dict[str, Array]]:
    """Each sample's outputs. Every stream starts from a fresh state.

    `state_pairs` maps an output to the input that it feeds on the next call. At the start of a
    stream that input is the sample's own, or zeros if the sample has none.
    """
    pairs = state_pairs or {}
    stream, state = None, dict[str, Array]()
    zeros: dict[str, dict[str, Array]] = {}
    for sample in samples:
        if sample.stream != stream:
            session.reset()
            stream, state = sample.stream, {}
        feed = dict(sample.feed)
        if pairs:
            if sample.signature not in zeros:
                zeros[sample.signature] = session.zeros(sample.signature)
            for name, zero in zeros[sample.signature].items():
                if name in pairs.values():
                    feed[name] = state.get(name, feed.get(name, zero))
        outputs = session.run(sample.signature, feed)
        state |= {fed: outputs[name] for name, fed in pairs.items() if name in outputs}
        yield outputs
