"""A decoder's summary for a terminal. What a model says is escaped, as its names are."""

from collections import Counter

from quantkit.decoders.report.findings import DecoderFindings
from quantkit.report import wording
from quantkit.report.terminal import laid_out, memory_used, methods_used, wrapped


def summary(findings: DecoderFindings) -> str:
    scores = findings.scores
    formats = Counter(row.precision for row in findings.rows).most_common()
    sections = {
        "Verdict": wrapped(f"{findings.verdict}. {findings.headline}"),
        "Model": wrapped(model_text(findings)),
        "Size": ["{} -> {} {}".format(*size_texts(findings))],
        "Latency": [
            f"{wording.latency_text(scores.decode_ms)} a token (LiteRT on this host, 1 thread)"
        ],
        "Fidelity": [
            *wrapped(", ".join(findings.figures)),
            *wrapped(f"against float, on {findings.basis}, through prefill and the cache"),
        ],
        **_answers(findings),
        "Layers": wrapped(", ".join(f"{count:,} {name}" for name, count in formats)),
        "Methods": methods_used(findings.rows),
        "Memory": memory_used(scores.peak_memory),
    }
    step = None if findings.verdict == "good" else findings.next_step
    return laid_out(sections, findings.notes(), findings.warnings(), step)


def model_text(findings: DecoderFindings) -> str:
    weights = wording.counted(findings.weight_count, "weight")
    cache = (
        f"a cache of {findings.how.context:,} tokens in {wording.size_text(findings.cache_size)}"
    )
    return f"{findings.family}, {weights}, {cache}"


def size_texts(findings: DecoderFindings) -> list[str]:
    *sizes, change = wording.size_texts(findings.float_size, findings.size)
    return [*sizes, f"{change}, {8 * findings.size / findings.weight_count:.1f} bits a weight"]


def _answers(findings: DecoderFindings) -> dict[str, list[str]]:
    if (answers := findings.answers) is None:
        return {}
    texts = {"Prompt": answers.prompt, "LiteRT-LM": answers.answer, "Float": answers.float_answer}
    return {title: wrapped(text) or ["(nothing)"] for title, text in texts.items()}
