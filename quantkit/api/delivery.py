"""Where the result will run, and in what form it is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.api.option_values import CONSTANTS
from quantkit.errors import QuantkitError, check_choice
from quantkit.exporter import Exported, export, weights_path
from quantkit.ir import Model
from quantkit.planner.assign.respell import respelled_at_best
from quantkit.rewriter import add_decode_ops
from quantkit.rewriter.reset import add_reset_signature, check_can_reset
from quantkit.targets import target_named
from quantkit.targets.compiler import Compiled
from quantkit.targets.older import OlderTarget
from quantkit.targets.target import Target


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
        target = target_named(name)
        target.check_installed()
        if constants is not None:
            check_choice("constant placement", constants, CONSTANTS)
            if constants not in target.placements:
                raise QuantkitError(
                    f"The {name} target cannot load {constants} constants. "
                    f"Use --constants {' or '.join(target.placements)}."
                )
        if target.compiler:
            accelerator = target.compiler.accelerator(accelerator)
        elif accelerator is not None:
            raise QuantkitError("--accelerator names an NPU. Add --target ethos-u.")
        return cls(target, accelerator, constants, reset_signature)

    def check(self, model: Model) -> None:
        # For an older release, that waits until the planner has respelled the model.
        if not isinstance(self.target, OlderTarget):
            self.target.check_model(respelled_at_best(model, self.target))
        if self.reset_signature:
            check_can_reset(model)

    def export(self, model: Model) -> Exported:
        if self.reset_signature:
            add_reset_signature(model)
        if isinstance(self.target, OlderTarget):
            self.target.finish_file(model)
        default = "auto" if "appended" in self.target.placements else "inline"
        return export(add_decode_ops(model), self.constants or default)

    def compile(self, path: Path) -> Compiled | None:
        compiler = self.target.compiler
        return compiler.compile(path, self.accelerator) if compiler and self.accelerator else None

    def compiled_path(self, path: Path) -> Path | None:
        compiler = self.target.compiler
        return path.with_name(f"{path.stem}{compiler.suffix}.tflite") if compiler else None

    def paths(self, path: Path, c_source: Path | None, *others: Path | None) -> Sequence[Path]:
        """Every file that saving to these paths writes."""
        writer = self.target.c_source
        if c_source and not writer:
            raise QuantkitError("--c-source is for TFLite Micro. Add --target micro or ethos-u.")
        if not path.name:
            raise QuantkitError(f"Cannot write {path}: it is a folder. Choose another output path.")
        return [
            path,
            *([weights_path(path)] if self.constants == "separate" else []),
            *filter(None, [self.compiled_path(path)]),
            *(writer.paths(c_source) if c_source and writer else []),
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
