"""The report as plain data, for JSON."""

import math
from dataclasses import asdict
from typing import Any

from quantkit.fidelity import Fidelity
from quantkit.ir import Tensor
from quantkit.plan import Scores, TradeOff, worse
from quantkit.report.explanation import explanation
from quantkit.report.findings import Findings
from quantkit.report.layers import LayerRow
from quantkit.report.runtimes import runtime_entries
from quantkit.report.storage import bytes_by_kind
from quantkit.targets.compiler import Compiled
from quantkit.working.request import Budget

VERSION = 1


def document(findings: Findings, analyzed: bool) -> dict[str, Any]:
    measured, request, npu = findings.verification, findings.how.request, findings.npu
    layers = [_layer(row) for row in findings.rows(analyzed)]
    cpu_ops = measured.cpu_ops
    return {
        "version": VERSION,
        "verdict": findings.verdict,
        "recipe": findings.recipe,
        "target": request.target.name if request else None,
        "runtime": measured.runtime.name,
        **runtime_entries(measured),
        "size": measured.size,
        "float_size": measured.float_size,
        "latency_ms": measured.latency_ms,
        "float_latency_ms": measured.float_latency_ms,
        "sqnr_db": findings.sqnr_db,
        "fidelity": list(map(fidelity_entry, findings.parts)),
        "samples": {
            "count": measured.sample_count,
            "fitted_count": measured.fitted_count,
            "synthetic": measured.synthetic,
            "held_out": None if measured.synthetic else measured.held_out,
        },
        "io": ports(findings),
        "arena_bytes": measured.arena_bytes,
        "npu": npu and _npu(npu),
        "cpu_ops": None if cpu_ops is None else [op._asdict() for op in cpu_ops],
        "verification_peak_memory": measured.peak_memory,
        "bytes": bytes_by_kind(measured.quantized_model, measured.size),
        "layers": layers,
        "worst_layers": [row.name for row in findings.worst_layers(analyzed)],
        "budget": budget_entry(request.budget) if request and request.budget else None,
        "trade_offs": [plan for plan in plans_tried(findings) if plan["sqnr_db"] is not None],
        "notes": findings.notes(),
        "warnings": findings.warnings(),
        "next_step": asdict(findings.next_step(analyzed)),
    }


def ports(findings: Findings) -> list[dict[str, Any]]:
    """The file's inputs and outputs, with the scales and zero points that an app must use."""
    return [
        {"signature": signature.key, "role": role, "name": name, **_port(tensor)}
        for signature in findings.verification.quantized_model.signatures
        for role, tensors in (
            ("input", signature.input_tensors()),
            ("output", signature.output_tensors()),
        )
        for name, tensor in tensors.items()
    ]


def plans_tried(findings: Findings) -> list[dict[str, Any]]:
    """With those that have no SQNR, for lack of samples or because they did not run."""
    return list(map(_trade_off, findings.plan.trade_offs)) if findings.plan else []


def _trade_off(plan: TradeOff) -> dict[str, Any]:
    return asdict(plan) | {
        "sqnr_db": _scores(worse(plan.search, plan.confirmation))["sqnr_db"],
        "search": _scores(plan.search),
        "confirmation": plan.confirmation and _scores(plan.confirmation),
    }


def _scores(scores: Scores) -> dict[str, float | None]:
    return {name: _finite(figure) for name, figure in asdict(scores).items()}


def fidelity_entry(part: Fidelity) -> dict[str, Any]:
    return asdict(part) | {"grade": str(part.grade)}


def budget_entry(budget: Budget) -> dict[str, Any]:
    return {
        "min_sqnr": _finite(budget.min_sqnr),
        "max_drop": _finite(budget.max_drop),
        "max_size": budget.max_size,
        "max_arena": budget.max_arena,
        "optimize": budget.optimize,
    }


def _finite(figure: float | None) -> float | None:
    """JSON has no infinity, and no NumPy numbers."""
    return float(figure) if figure is not None and math.isfinite(figure) else None


def _port(tensor: Tensor) -> dict[str, Any]:
    parameters = None if tensor.is_float else tensor.quantization
    return {
        "dtype": tensor.dtype,
        "shape": None if tensor.shape is None else list(tensor.shape),
        "scale": float(parameters.scale[0]) if parameters else None,
        "zero_point": int(parameters.zero_point[0]) if parameters else None,
    }


def _npu(result: Compiled) -> dict[str, Any]:
    return {
        "accelerator": result.accelerator,
        "ops": result.npu_op_count,
        "cpu_ops": [asdict(op) for op in result.cpu_ops],
        "arena_bytes": result.arena_bytes,
    }


def _layer(row: LayerRow) -> dict[str, Any]:
    layer = asdict(row)
    if row.error:
        layer["error"]["explanation"] = explanation(row.error)
    return layer
