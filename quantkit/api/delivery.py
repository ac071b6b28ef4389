"""Where the result will run, and in what form it is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit import progress
from quantkit.api.choices import CONSTANTS, check_choice
from quantkit.errors import QuantkitError
from quantkit.exporter import Exported, export, weights_path
from quantkit.ir import Model
from quantkit.rewriter.reset import add_reset_signature, check_can_reset
from quantkit.targets import TARGETS, Target
from quantkit.targets.c_source import c_source_paths
from quantkit.targets.ethos_u import ETHOS_U, check_fallbacks
from quantkit.targets.vela import VelaResult, accelerator_name, compile_for_npu


@dataclass(frozen=True)
class Delivery:
    target: Target
    # None unless the target is an NPU.
    accelerator: str | None
    constants: str | None
    reset_signature: bool

    @classmethod
    def of(
        cls, name: str, accelerator: str | None, constants: str | None, reset_signature: bool
    ) -> "Delivery":
        check_choice("target", name, TARGETS)
        target = TARGETS[name]
        target.check_installed()
        if constants is not None:
            check_choice("constant placement", constants, CONSTANTS)
            if constants not in target.placements:
                raise QuantkitError(
                    f"The {name} target cannot load {constants} constants. "
                    f"Use --constants {' or '.join(target.placements)}."
                )
        if target is ETHOS_U:
            accelerator = accelerator_name(accelerator)
        elif accelerator is not None:
            raise QuantkitError("--accelerator names an NPU. Add --target ethos-u.")
        return cls(target, accelerator, constants, reset_signature)

    def check(self, model: Model) -> None:
        self.target.check_model(model)
        if self.reset_signature:
            check_can_reset(model)

    def export(self, model: Model) -> Exported:
        if self.reset_signature:
            add_reset_signature(model)
        default = "auto" if "appended" in self.target.placements else "inline"
        return export(model, self.constants or default)

    def compile(self, path: Path) -> VelaResult | None:
        if self.accelerator is None:
            return None
        progress.report("Compiling for the NPU")
        npu = compile_for_npu(path, self.accelerator)
        check_fallbacks(npu)
        return npu

    def paths(self, path: Path, c_source: Path | None, *others: Path | None) -> Sequence[Path]:
        """Every file that saving to these paths writes."""
        if c_source and not self.target.static_shapes:
            raise QuantkitError("--c-source is for TFLite Micro. Add --target micro or ethos-u.")
        if not path.name:
            raise QuantkitError(f"Cannot write {path}: it is a folder. Choose another output path.")
        return [
            path,
            *([weights_path(path)] if self.constants == "separate" else []),
            *([vela_path(path)] if self.accelerator else []),
            *(c_source_paths(c_source) if c_source else []),
            *filter(None, others),
        ]

    def flags(self) -> Iterator[str]:
        """Not for the target, which the report takes from the request."""
        if self.accelerator:
            yield from ("--accelerator", self.accelerator)
        if self.constants:
            yield from ("--constants", self.constants)
        if self.reset_signature:
            yield "--reset-signature"


def vela_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}_vela.tflite")
