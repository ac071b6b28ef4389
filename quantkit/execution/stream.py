"""Run samples in order, as an app would."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from quantkit.exporter import Exported
from quantkit.ir import Array, Model

if TYPE_CHECKING:
    from quantkit.data import Sample


class Runner(Protocol):
    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]: ...

    def reset(self) -> None: ...

    def zeros(self, signature: str) -> dict[str, Array]: ...


class Streamer(Protocol):
    """Runs one model after another over samples, as a `Program` does."""

    def load(self, model: Model, name: str, file: Exported) -> None: ...

    def limit_loops(self, float_run_s: float) -> None: ...

    def stream(
        self, samples: Iterable["Sample"]
    ) -> Iterator[tuple["Sample", dict[str, Array]]]: ...


def run_stream(
    session: Runner, samples: Iterable["Sample"], pairs: Mapping[str, str]
) -> Iterator[tuple["Sample", dict[str, Array]]]:
    """Each sample with its outputs. Every stream starts from a fresh state.

    `pairs` maps an output to the input that it feeds on the next call. At the start of a
    stream that input is the sample's own, or zeros if the sample has none.
    """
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
        yield sample, outputs
