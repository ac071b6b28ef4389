"""Try Keras's layers and TensorFlow's functions one by one, and print the page docs/sweep.md.

    python calibration/sweep/run.py [--only REGEX] [--target cpu|micro] [--folder build/sweep]

Each case is lowered for both targets, quantized with `--effort fast` on `cpu`, and with
`--integer-only` on `micro`, and compared with TensorFlow's own result on new samples. The exit
status is 1 if any is wrong in silence.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import page
from scoring import OPTIONS, WRONG, judge, workers_reused

_LIST_FILE = "cases.json"


def lower_all(folder: Path, only: str) -> None:
    """Runs in a process of its own, since quantkit's never holds TensorFlow."""
    os.environ |= {"QUANTKIT_CACHE": "", "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1"}
    # Standard output is for the page.
    os.dup2(2, 1)
    import lowering

    with workers_reused():
        for name in filter(re.compile(only).search, lowering.CASES):
            print(f"Lowering {name}", flush=True)
            lowering.lower(folder / name)
    listing = {"cases": list(lowering.CASES), "left_out": lowering.LEFT_OUT}
    (folder / _LIST_FILE).write_text(json.dumps(listing))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="such as 'signal|Conv3D'")
    parser.add_argument("--target", choices=list(OPTIONS), help="by default, both")
    parser.add_argument("--folder", type=Path, default=Path("build/sweep"), help="for all files")
    parser.add_argument("--lowered", action="store_true", help="reuse the folder's float files")
    options = parser.parse_args(arguments)
    folder, targets = options.folder, [options.target] if options.target else list(OPTIONS)
    folder.mkdir(parents=True, exist_ok=True)
    if not (options.lowered and (folder / _LIST_FILE).exists()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(lower_all, folder, options.only).result()
    listing, outcomes = json.loads((folder / _LIST_FILE).read_text()), {}
    with workers_reused():
        for name in filter(re.compile(options.only).search, listing["cases"]):
            outcomes[name] = {target: judge(folder / name, target) for target in targets}
            for target, outcome in outcomes[name].items():
                words = name, target, outcome.kind, outcome.brief, outcome.message
                print(*filter(None, words), sep=": ", file=sys.stderr)
    print(page.text(outcomes, targets, listing["left_out"]))
    sys.exit(any(o.kind == WRONG for row in outcomes.values() for o in row.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
