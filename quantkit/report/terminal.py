"""The summary for a terminal: plain text, with names from the model escaped."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from quantkit.escaping import printable
from quantkit.report import gpu, wording
from quantkit.report.advice import NextStep
from quantkit.report.document import ports
from quantkit.report.explanation import explanation
from quantkit.report.findings import Findings
from quantkit.report.layers import LayerRow
from quantkit.report.runtimes import runtime_sentences
from quantkit.report.wording import shortened, table

_WIDTH = 100
_MARGIN = 10
_MOST_ROWS = 12


def summary(findings: Findings) -> str:
    size, latency = _costs(findings)
    cpu_ops = findings.verification.cpu_ops
    runtimes = runtime_sentences(findings.verification)
    sections = {
        "Verdict": wrapped(f"{findings.verdict}. {findings.headline}"),
        "Size": [size],
        "Latency": [latency] if cpu_ops is None else [],
        "GPU": [] if cpu_ops is None else [gpu.share_text(cpu_ops)],
        "Fidelity": _fidelity(findings),
        "Worst": _worst(findings),
        "I/O": _ports(findings),
        "Layers": list(_layers(findings)),
        "Methods": methods_used(findings.rows(analyzed=False)),
        "Runtime": [line for text in runtimes for line in wrapped(text, hang="  ")],
        "Arena": _arena(findings),
        "NPU": _npu(findings),
        "Memory": memory_used(findings.verification.peak_memory),
    }
    step = None if findings.verdict == "good" else findings.next_step(findings.needs_analysis)
    return laid_out(sections, findings.notes(), findings.warnings(), step)


def laid_out(
    sections: Mapping[str, Sequence[str]],
    notes: Sequence[str],
    warnings: Sequence[str],
    step: NextStep | None,
) -> str:
    """Each section's lines beside its title, and then what every summary ends with."""
    blocks = [line for title, lines in sections.items() for line in _titled(title, lines)]
    for title, texts in (("Note", notes), ("WARNING", warnings)):
        blocks += [line for text in texts for line in _titled(title, wrapped(text))]
    return "\n".join([*blocks, *_titled("Next", _next_step(step) if step else [])])


def _costs(findings: Findings) -> list[str]:
    measured = findings.verification
    times = measured.float_latency_ms, measured.latency_ms
    runtime = measured.runtime.product
    speed = wording.change_text(*times, "faster", "slower than float")
    rows = [
        wording.size_texts(measured.float_size, measured.size),
        [*map(wording.latency_text, times), f"{speed} ({runtime} on this host, 1 thread)".strip()],
    ]
    return table([[before, "->", after, change] for before, after, change in rows], gap=" ")


def _fidelity(findings: Findings) -> list[str]:
    if not findings.parts:
        return ["not measured"]
    parts = sorted(findings.parts, key=lambda part: part.badness())
    rows = [[shortened(findings.part_name(part), 40), *wording.figures(part)] for part in parts]
    return [*_limited(table(rows), "better"), f"against float, on {findings.basis}"]


def _worst(findings: Findings) -> list[str]:
    lines = []
    for row in findings.worst_layers(findings.needs_analysis):
        assert row.error
        lines.append(
            printable(f"{shortened(row.label)} ({row.op}): {row.error.share:.0%} of the error")
        )
        lines += wrapped(explanation(row.error), "  ")
    return lines


def _ports(findings: Findings) -> list[str]:
    """Only where the app has something to convert."""
    quantized = [port for port in ports(findings) if port["scale"] is not None]
    several = len({port["signature"] for port in quantized}) > 1
    rows = [
        [
            port["role"],
            f"{port['signature']}/{port['name']}" if several else port["name"],
            port["dtype"],
            f"scale {port['scale']:.9g}",
            f"zero point {port['zero_point']}",
        ]
        for port in quantized
    ]
    return [*table(rows), "real = scale * (integer - zero point)"] if rows else []


def _layers(findings: Findings) -> Iterator[str]:
    counts = Counter(row.precision for row in findings.rows(analyzed=False) if row.op != "INPUT")
    yield ", ".join(f"{count:,} {precision}" for precision, count in counts.most_common()) or "none"
    groups = list(findings.exceptions().items())
    for (precision, reason), rows in groups[:_MOST_ROWS]:
        names = wording.listed([f"{row.label} ({row.op})" for row in rows])
        yield from wrapped(f"{precision}: {names}" + (f": {reason}" if reason else ""), hang="  ")
    if rest := sum(len(rows) for _, rows in groups[_MOST_ROWS:]):
        yield f"and {rest:,} more, which --report and --json list"


def methods_used(rows: Sequence[LayerRow]) -> list[str]:
    counts = Counter(method for row in rows for method in row.methods)
    used = (f"{method} ({wording.counted(n, 'layer')})" for method, n in counts.most_common())
    return wrapped(", ".join(used))


def memory_used(peak: int | None) -> list[str]:
    return [f"{wording.size_text(peak)} at most, to verify"] if peak else []


def _arena(findings: Findings) -> list[str]:
    size = findings.verification.arena_bytes
    return [] if size is None else [f"{size:,} bytes, on this host's TFLite Micro"]


def _npu(findings: Findings) -> list[str]:
    if (npu := findings.npu) is None:
        return []
    return [
        f"{wording.counted(npu.npu_op_count, 'op')} on {npu.accelerator}, "
        f"{len(npu.cpu_ops) or 'none'} on the CPU; arena about {npu.arena_bytes:,} bytes"
    ]


def _next_step(step: NextStep) -> list[str]:
    # Not wrapped, so that they can be pasted.
    to_paste = [*(step.recipe_file or "").splitlines(), *([""] if step.recipe_file else [])]
    to_paste += [step.command] if step.command else []
    return [*wrapped(step.text), *(f"  {printable(line)}" for line in to_paste)]


def wrapped(text: str, indent: str = "", hang: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH - _MARGIN,
        initial_indent=indent,
        subsequent_indent=indent + hang,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _limited(lines: list[str], rest: str) -> list[str]:
    hidden = len(lines) - _MOST_ROWS
    return [*lines[:_MOST_ROWS], f"and {hidden:,} {rest}"] if hidden > 1 else lines


def _titled(title: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if i else title:{_MARGIN}}{line}".rstrip() for i, line in enumerate(lines)]
