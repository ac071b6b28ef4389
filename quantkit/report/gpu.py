"""What the summary says of a file that was run on the GPU."""

from collections import defaultdict
from collections.abc import Sequence

from quantkit.report import wording
from quantkit.verifier.cpu_ops import CUT_OFF, OpOnCpu

# The JSON report has them all.
_MOST_NAMED = 40


def share_text(cpu_ops: Sequence[OpOnCpu]) -> str:
    but = f" but {len(cpu_ops):,}" if cpu_ops else ""
    return f"the GPU runs every op{but}; its latency was not measured"


def fallback_warnings(cpu_ops: Sequence[OpOnCpu]) -> list[str]:
    groups = defaultdict[str, list[str]](list)
    for each in sorted(cpu_ops, key=lambda each: each.reason == CUT_OFF):
        groups[each.reason.rstrip(".")].append(f"{each.op} {wording.shortened(each.name)!r}")
    named = [f"{wording.listed(ops, most=_MOST_NAMED)} ({why})" for why, ops in groups.items()]
    return [f"These stay on the CPU: {'; '.join(named)}."] if named else []
