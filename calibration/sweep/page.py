"""The sweep's results as Markdown."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

from scoring import CONVERTS, REFUSED, WARNED, WRONG, Outcome

Outcomes = Mapping[str, Mapping[str, Outcome]]
_KINDS = (CONVERTS, WARNED, REFUSED, WRONG)
_GROUPS = {
    "layers": "keras.layers",
    "activations": "keras.activations",
    "signal": "tf.signal",
    "resize": "tf.image.resize",
    "math": "tf.math",
}
_INTRODUCTION = """# The sweep

Which of Keras's layers and TensorFlow's functions convert. Each case is a model of that one layer
or function. It is quantized with `--effort fast` and 100 random samples: on `cpu` with no other
option, and on `micro` with `--integer-only`. The file then runs on the target's runtime, and is
compared with TensorFlow's own result on 32 new samples. This page is the output of:

```console
python calibration/sweep/run.py > docs/sweep.md
```

`--only REGEX` picks cases, and standard error has each refusal in full.

| Outcome | Meaning |
| --- | --- |
| A figure | It converts, at 20 dB or more. Of an integer result, 95% or more is equal. |
| Warned | The file is worse, and its verdict is below good or a note tells of its jumps. |
| Refused | No file is written. The error names these ops or layers, and says what to change. |
| Wrong in silence | It is worse with no such word, or the imported float model is below 60 dB. |

Near a jump, as in `atan2` or `floormod`, one rounding makes a large error. A verdict cannot show
that unless one of its samples lies there.

Every public name of `keras.layers`, `keras.activations`, `tf.signal` and `tf.math` has a case, is
an alias of one, or is listed as left out. Keras models are `.keras` files with a free batch size,
and run as at inference, where most augmentation layers do nothing. After a hyphen, a name tells of
options that change the ops.
"""


def text(outcomes: Outcomes, targets: Sequence[str], left_out: Mapping[str, dict[str, str]]) -> str:
    versions = [f"{name} {version(name)}" for name in ("tensorflow", "keras", "ai-edge-litert")]
    totals = []
    for target in targets:
        counts = Counter(row[target].kind for row in outcomes.values())
        shares = (f"{counts[kind]} ({counts[kind] / len(outcomes):.1%})" for kind in _KINDS)
        totals.append([f"`{target}`", *shares])
    parts = [
        _INTRODUCTION + f"\nMeasured with {', '.join(versions)} on {platform.machine()}.",
        "## Totals",
        _table([f"Of {len(outcomes)} cases", *map(str.capitalize, _KINDS)], totals),
    ]
    groups = defaultdict(list)
    for name, row in outcomes.items():
        group, _, case = name.partition(".")
        groups[_GROUPS[group]].append([case, *(_cell(row[target]) for target in targets)])
    for group, rows in groups.items():
        parts += [f"## `{group}`", _table(["Case", *(f"`{target}`" for target in targets)], rows)]
        if reasons := left_out.get(group):
            rows = [[why, ", ".join(names.split())] for why, names in reasons.items()]
            parts.append(_table(["Left out", "Names"], rows))
    return "\n\n".join(parts)


def _cell(outcome: Outcome) -> str:
    return outcome.brief if outcome.kind == CONVERTS else f"**{outcome.kind}**: {outcome.brief}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
