"""What a decoder's run found, put together once for the terminal, scripts and the page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from quantkit.decoders.compression import StoredLayer
from quantkit.decoders.decoder import TABLE
from quantkit.decoders.proof import Answers, TextScores
from quantkit.decoders.proof.grades import FEWEST_TOKENS, grade_of
from quantkit.decoders.report.advice import DecoderInvocation, next_step
from quantkit.fidelity import Grade
from quantkit.report import wording
from quantkit.report.advice import NextStep
from quantkit.report.layers import LayerRow
from quantkit.report.wording import HEADLINES, NOT_MEASURED

_MOST_BLAMED = 3
_SAME_SOURCE = (
    "The held-out text comes from the same source as the calibration text. On other subjects or "
    "languages the file may be further from float."
)
_OTHER_PROMPT = (
    "LiteRT-LM makes other tokens of a prompt than the checkpoint's own template and tokenizer "
    "do, so its answers may be worse than the figures suggest."
)


@dataclass(frozen=True)
class MatrixRow(LayerRow):
    weights: int = 0
    # The KL divergence that its rounding is estimated to cause.
    harm: float | None = None


@dataclass(frozen=True)
class DecoderFindings:
    how: DecoderInvocation
    family: str
    weight_count: int
    cache_size: int
    tflite_size: int
    stored: Sequence[StoredLayer]
    scores: TextScores
    # The scores are of quantkit's own passage.
    built_in: bool
    # None unless a .litertlm was made and has answered.
    bundle_size: int | None
    answers: Answers | None
    more_notes: Sequence[str]
    more_warnings: Sequence[str]

    @property
    def size(self) -> int:
        return self.bundle_size if self.how.bundled and self.bundle_size else self.tflite_size

    @property
    def float_size(self) -> int:
        return 4 * self.weight_count

    @property
    def verdict(self) -> str:
        fidelity = self.scores.fidelity
        if not self._doubt:
            return str(fidelity.grade)
        # Too little evidence can show that a file is bad, but not that it is usable.
        grade = grade_of(fidelity.kl)
        return str(grade) if grade <= Grade.POOR else NOT_MEASURED

    @property
    def _doubt(self) -> str:
        if self.how.data is None:
            return "The file runs. With no samples, it was compared with float on one passage only."
        if self.built_in or self.scores.tokens < FEWEST_TOKENS:
            return (
                f"A grade takes {FEWEST_TOKENS} scored tokens, and so about "
                f"{16 * FEWEST_TOKENS:,} tokens of text that does not repeat. Give more."
            )
        return ""

    @property
    def headline(self) -> str:
        if self.verdict == NOT_MEASURED:
            return self._doubt
        if self.scores.fidelity.is_in_doubt and not self._doubt:
            return "The KL divergence is too near the limit of this grade to rule out a loss."
        return HEADLINES[Grade[self.verdict.upper()]]

    @property
    def basis(self) -> str:
        """What fidelity was measured on."""
        kind = "token" if self.built_in else "held-out token"
        where = "a built-in passage" if self.built_in else wording.counted(self.scores.runs, "run")
        return f"{wording.counted(self.scores.tokens, kind)} of {where}"

    @property
    def figures(self) -> list[str]:
        found = self.scores.fidelity
        if found.kl is None:
            return ["NaN or infinity"]
        interval = found.kl_interval if found.kl >= wording.LEAST_KL else None
        return [
            wording.kl_text(found.kl),
            *(["between {:.2g} and {:.2g}".format(*interval)] if interval else []),
            f"{found.agreement:.1%} top-1 agreement",
            f"perplexity {found.perplexity:.4g} (float {found.float_perplexity:.4g})",
        ]

    @cached_property
    def rows(self) -> list[LayerRow]:
        return [_row(layer) for layer in self.stored]

    @property
    def worst_layers(self) -> list[LayerRow]:
        harmful = sorted((x for x in self.stored if x.harm), key=lambda x: -(x.harm or 0))
        return [_row(layer) for layer in harmful[:_MOST_BLAMED]]

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        """Largest first. They add up to `size`."""
        kinds = Counter[str]()
        for layer in self.stored:
            kinds[f"{layer.format} weights"] += layer.bytes
        kinds["graph and names"] = self.tflite_size - kinds.total()
        kinds["tokenizer and template"] = self.size - self.tflite_size
        return {kind: size for kind, size in kinds.most_common() if size > 0}

    @property
    def next_step(self) -> NextStep:
        return next_step(self.how, self.verdict, self.size)

    def notes(self) -> list[str]:
        return [*self.more_notes, *([_SAME_SOURCE] if not self.built_in else [])]

    def warnings(self, with_fidelity: bool = True) -> list[str]:
        found = list(self.more_warnings)
        if with_fidelity and self.verdict in (str(Grade.POOR), str(Grade.RUINED)):
            found.insert(0, f"Fidelity is {self.verdict}: {', '.join(self.figures)}.")
        if self.answers and not self.answers.same_prompt:
            found.append(_OTHER_PROMPT)
        return found


def _row(layer: StoredLayer) -> MatrixRow:
    return MatrixRow(
        name=layer.name,
        label=layer.name,
        op="EMBEDDING_LOOKUP" if layer.name == str(TABLE) else "FULLY_CONNECTED",
        precision=layer.format,
        methods=list(layer.methods),
        bytes=layer.bytes,
        rationale="" if layer.harm is None else f"Estimated harm: KL {layer.harm:.2g}.",
        weights=layer.weights,
        harm=layer.harm,
    )
