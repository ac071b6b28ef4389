"""What a run found, put together once for the terminal, scripts and the page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, partial

from quantkit.data.splits import ENOUGH_TO_GRADE
from quantkit.errors import QuantkitError
from quantkit.execution import LITERT
from quantkit.fidelity import Fidelity, Grade
from quantkit.fidelity.estimates import FEWEST_SAMPLES
from quantkit.fidelity.grades import WARNING_DB
from quantkit.ir.tables import DECODE, has_decode_ops, with_tables_looked_up
from quantkit.lists import first_few
from quantkit.plan import Plan
from quantkit.precision import PRECISIONS
from quantkit.report import gpu, wording
from quantkit.report.advice import Adviser, NextStep
from quantkit.report.invocation import Invocation
from quantkit.report.layers import LayerRow, layer_rows
from quantkit.report.runtimes import guest_warning
from quantkit.report.slowness import cause_of_slowness, cure_for_slowness
from quantkit.report.wording import HEADLINES, NOT_MEASURED
from quantkit.targets.compiler import Compiled
from quantkit.targets.micro_ops import RESOLVER_METHODS
from quantkit.verifier import Analysis, Verification, analyze_layers
from quantkit.verifier.guest import lowest_sqnr_db
from quantkit.verifier.layers.matching import nearest_form

# Timings of one file differ by about this much from run to run.
_TIMING_NOISE, _TIMING_NOISE_MS = 1.2, 0.02
_MOST_BLAMED = 3
_MOST_OPS = 20
# The analysis holds the float model in memory, so for a larger one it waits to be asked for.
_LARGEST_UNASKED = 1 << 30


class Findings:
    """Methods that take `analyzed` run the layer analysis if it is true, once."""

    def __init__(
        self,
        verification: Verification,
        plan: Plan | None,
        how: Invocation,
        npu: Compiled | None,
        notes: Sequence[str],
        warnings: Sequence[str],
    ) -> None:
        self.verification, self.plan, self.how, self.npu = verification, plan, how, npu
        self._notes = [*verification.float_model.notes, *(plan.notes if plan else ()), *notes]
        self._warnings = [*verification.warnings, *(plan.warnings if plan else ()), *warnings]
        self._rows: dict[bool, list[LayerRow]] = {}
        self._next_step: NextStep | None = None
        # Layers are matched, and analyzed on LiteRT, with their weights as constants.
        self._file = with_tables_looked_up(verification.quantized_model)
        # The planned model computes what the imported one does, in the scales of the file.
        self._reference = plan.model if plan else nearest_form(verification.float_model, self._file)
        self.parts: list[Fidelity] = [] if verification.synthetic else verification.fidelity
        self.worst_part = verification.worst if self.parts else None
        self.sqnr_db = lowest_sqnr_db(self.parts)
        poor = self.worst_part is not None and self.worst_part.grade <= Grade.POOR
        # Too little evidence can show that a file is bad, but not that it is usable.
        graded = self.worst_part if poor or not self._doubt else None
        self.verdict = str(graded.grade) if graded else NOT_MEASURED
        self.needs_analysis = plan is None or (poor and verification.float_size <= _LARGEST_UNASKED)

    @property
    def _doubt(self) -> str:
        """Why the figures may be better than the truth."""
        if self.verification.scarce:
            return (
                "The file was fitted to so few samples that its figures can be far too high. "
                f"Give at least {ENOUGH_TO_GRADE} for each signature."
            )
        if self.verification.held_out is False:
            return (
                "The statistics may have been fitted to these very samples, so the figures can be "
                "far too high. Gather them from 100 samples or more, or leave out --stats."
            )
        if self.verification.fewest_samples < FEWEST_SAMPLES:
            return (
                f"A grade takes {FEWEST_SAMPLES} samples for each signature that repeat no other. "
                "Give more."
            )
        return ""

    @property
    def headline(self) -> str:
        if self.worst_part and self.verdict == NOT_MEASURED:
            return self._doubt
        if self.worst_part and self.worst_part.is_in_doubt:
            return "The samples are too few to rule out a loss. Run `compare` on more to settle it."
        if self.worst_part:
            return HEADLINES[self.worst_part.grade]
        if not self.verification.synthetic:
            return "The file runs, but the samples gave no output to compare."
        ran = "runs on synthetic inputs" if self.verification.sample_count else "loads"
        return f"The file {ran}. With no samples, fidelity was not measured."

    @property
    def basis(self) -> str:
        """What fidelity was measured on."""
        kind = {True: "held-out ", False: "calibration ", None: ""}[self.verification.held_out]
        kind = "synthetic " if self.verification.synthetic else kind
        counted = wording.counted(self.verification.sample_count, f"{kind}sample")
        more = self.verification.fitted_count
        return f"{counted}, checked on {more} fitted" if more else counted

    @cached_property
    def recipe(self) -> str:
        """The plan's, or the one that a file from elsewhere looks like."""
        if self.plan and self.plan.recipe:
            return self.plan.recipe.name
        rows = [row for row in self.rows(analyzed=False) if row.precision in PRECISIONS]
        counts = Counter(row.precision for row in rows if row.precision != "float")
        # Tools keep some layers wider than their recipe, but none narrower.
        narrow = [
            name
            for name in reversed(PRECISIONS)
            if counts[name] and PRECISIONS[name].weights.narrow
        ]
        return narrow[0] if narrow else max(counts, key=counts.__getitem__, default="float")

    @cached_property
    def analysis(self) -> Analysis | None:
        measured = self.verification
        # It runs on our own LiteRT, and cannot explain what another release does.
        if not self.parts or (measured.guest_run and measured.guest_run.falls_short):
            return None
        try:
            self.how.check_source()
            return analyze_layers(
                self._reference,
                self._file,
                measured.samples,
                same_scales=self.plan is not None,
            )
        except (QuantkitError, OSError, RuntimeError, ValueError) as error:
            # LiteRT raises the last two. The outputs were measured, and that result stands.
            self._warnings.append(f"The layers could not be analyzed: {error}")
            return None

    def rows(self, analyzed: bool) -> list[LayerRow]:
        if analyzed not in self._rows:
            errors = self.analysis.errors if analyzed and self.analysis else {}
            planned = self.plan.layers if self.plan else {}
            self._rows[analyzed] = layer_rows(self._reference, self._file, planned, errors)
        return self._rows[analyzed]

    def worst_layers(self, analyzed: bool) -> list[LayerRow]:
        shares = [(row.error.share, row) for row in self.rows(analyzed) if row.error]
        shares.sort(key=lambda entry: -entry[0])
        return [row for share, row in shares[:_MOST_BLAMED] if share > shares[0][0] / 10]

    def next_step(self, analyzed: bool) -> NextStep:
        """Suggestions are tried once, so the first answer stands."""
        if self._next_step is None:
            worst = partial(
                self.worst_layers, analyzed or self.verification.float_size <= _LARGEST_UNASKED
            )
            known = self.verification, self._reference, worst, self.how, self.recipe, self.verdict
            self._next_step = Adviser(*known).next_step()
        return self._next_step

    def exceptions(self) -> dict[tuple[str, str], list[LayerRow]]:
        """The layers that are not in the recipe's precision, by precision and reason."""
        groups = defaultdict(list)
        static = PRECISIONS[self.recipe].static
        for row in self.rows(analyzed=False):
            unexplained = self.plan is None and static and row.precision == "float"
            if (row.reason or unexplained) and row.op != "INPUT":
                groups[row.precision, row.reason].append(row)
        return dict(groups)

    def part_name(self, part: Fidelity) -> str:
        several = len(self.verification.float_model.signatures) > 1
        return f"{part.signature}/{part.label}" if several else part.label

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if has_decode_ops(self.verification.quantized_model):
            notes.append(
                f"Only TFLite Micro runs this file, and the app must register the custom op "
                f"{DECODE}: call {RESOLVER_METHODS[DECODE]}() on its resolver, as --c-source does. "
                "The op expands one layer's weights at a time, and the arena includes them."
            )
        if self.plan is None and self.analysis and self.analysis.rescaled:
            notes.append(
                "The file's weights were rescaled, so its tensors were fitted to the float ones "
                "channel by channel before the layers were compared."
            )
        return list(dict.fromkeys(notes))

    def warnings(self, with_fidelity: bool = True) -> list[str]:
        found = [self._fidelity_warning()] if with_fidelity else []
        found += [*map(self._columns_warning, self.parts), *map(self._extremes_warning, self.parts)]
        found += [self._latency_warning(), self._npu_warning(), guest_warning(self.verification)]
        found += gpu.fallback_warnings(self.verification.cpu_ops or ())
        return list(dict.fromkeys(filter(None, [*found, *self._warnings])))

    def _fidelity_warning(self) -> str | None:
        part = self.verification.worst
        if part is None or part.grade > Grade.POOR:
            return None
        reads = (
            f"{wording.shortened(self.part_name(part))} reads {', '.join(wording.figures(part))}"
        )
        if self.verification.synthetic:
            return (
                f"On synthetic inputs, output {reads}. Real inputs may fare better or worse: "
                "give samples with --data."
            )
        text = f"Fidelity is {part.grade}: output {reads}."
        if worst := self.worst_layers(self.needs_analysis):
            names = wording.listed([row.label for row in worst])
            text += f" Worst {'layers' if len(worst) > 1 else 'layer'}: {names}."
        elif not self.needs_analysis:
            text += " Add --report to find the worst layers."
        return text

    def _columns_warning(self, part: Fidelity) -> str | None:
        if part.columns_db is None or part.columns_db >= WARNING_DB:
            return None
        numbers = wording.listed(list(map(str, part.lost_columns)), most=8)
        lost = f"column{'s' * (len(part.lost_columns) > 1)} {numbers}" if numbers else "what varies"
        text = (
            f"Output {wording.shortened(self.part_name(part))} has lost {lost}: with the mean "
            f"taken out, the worst reads {wording.sqnr_text(part.columns_db)}."
        )
        request = self.how.request
        if request and request.output_type != "float32" and (part.sqnr_db or 0) >= 2 * WARNING_DB:
            text += (
                " An integer output has one scale, and must hold zero. Use --output-type float, or "
                "have the model return these values apart, or standardized."
            )
        return text

    def _extremes_warning(self, part: Fidelity) -> str | None:
        if part.standouts_db is None or part.standouts_db >= WARNING_DB:
            return None
        return (
            f"On a sample that sets the extreme of a range, what stands out in output "
            f"{wording.shortened(self.part_name(part))} reads "
            f"{wording.sqnr_text(part.standouts_db)}. Rare inputs like it may be lost."
        )

    def _latency_warning(self) -> str | None:
        before, after = self.verification.float_latency_ms, self.verification.latency_ms
        # The host says nothing of an NPU or a microcontroller, and float files differ by noise.
        if self.npu or self.verification.runtime != LITERT or self.recipe == "float":
            return None
        if not before or not after or after < _TIMING_NOISE * before + _TIMING_NOISE_MS:
            return None
        rows = self.rows(analyzed=False)
        sentences = (
            f"The quantized model is {after / before:.1f}x slower than float on this host.",
            cause_of_slowness(self.verification, self.plan, rows, self.how.target),
            cure_for_slowness(rows, self.how.request),
            "Measure on your device before you rely on either figure.",
        )
        return " ".join(filter(None, sentences))

    def _npu_warning(self) -> str | None:
        if not self.npu or not self.npu.cpu_ops:
            return None
        ops = first_few(map(str, self.npu.cpu_ops), _MOST_OPS)
        return f"These fall back from the NPU to the CPU: {ops}."
