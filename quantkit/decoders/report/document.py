"""A decoder's report as plain data. Keys that any report has mean the same here."""

from dataclasses import asdict
from typing import Any

from quantkit.decoders.report.findings import DecoderFindings
from quantkit.execution import LITERT
from quantkit.report.document import VERSION, budget_entry, fidelity_entry
from quantkit.working.request import Budget


def document(findings: DecoderFindings) -> dict[str, Any]:
    how, scores, answers = findings.how, findings.scores, findings.answers
    fidelity = scores.fidelity
    return {
        "version": VERSION,
        "verdict": findings.verdict,
        "recipe": how.recipe,
        "target": "cpu",
        "runtime": LITERT.name,
        "oldest_runtime": None,
        "runtime_python": None,
        "size": findings.size,
        "float_size": findings.float_size,
        "latency_ms": scores.decode_ms,
        "float_latency_ms": None,
        "sqnr_db": fidelity.sqnr_db,
        "fidelity": [fidelity_entry(fidelity)],
        "samples": {
            "count": scores.runs,
            "fitted_count": 0,
            "synthetic": findings.built_in,
            "held_out": None if findings.built_in else True,
        },
        "decoder": {
            "family": findings.family,
            "weights": findings.weight_count,
            "context": how.context,
            "cache_size": findings.cache_size,
            "scored_tokens": scores.tokens,
            "tflite_size": findings.tflite_size,
            "litertlm_size": findings.bundle_size,
        },
        "answers": answers
        and {
            "prompt": answers.prompt,
            "answer": answers.answer,
            "float_answer": answers.float_answer,
        },
        "io": _ports(findings),
        "arena_bytes": None,
        "npu": None,
        "cpu_ops": None,
        "verification_peak_memory": scores.peak_memory,
        "bytes": findings.bytes_by_kind,
        "layers": list(map(asdict, findings.rows)),
        "worst_layers": [row.name for row in findings.worst_layers],
        "budget": budget_entry(Budget(max_size=how.max_size)) if how.max_size else None,
        "trade_offs": [],
        "notes": findings.notes(),
        "warnings": findings.warnings(),
        "next_step": asdict(findings.next_step),
    }


def _ports(findings: DecoderFindings) -> list[dict[str, Any]]:
    return [
        {"signature": key, "role": role, "name": name}
        | {"dtype": port.dtype.name, "shape": list(port.shape), "scale": None, "zero_point": None}
        for key, ports in findings.scores.signatures.items()
        for role, by_name in (("input", ports.inputs), ("output", ports.outputs))
        for name, port in by_name.items()
    ]
