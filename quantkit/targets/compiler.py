"""A tool that turns a quantized file into the one that an NPU runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class CpuOp:
    """An op that the compiler left to the CPU."""

    op: str
    name: str
    # Of its first input.
    dtype: str
    # In the compiler's words; empty if it gave none.
    reason: str

    def __str__(self) -> str:
        where = f" at {self.name!r}" if self.name else ""
        return self.op + where + (f" ({self.reason})" if self.reason else "")


@dataclass(frozen=True)
class Compiled:
    content: bytes = field(repr=False)
    accelerator: str
    cpu_ops: tuple[CpuOp, ...]
    # As the compiler counts them, after it has split ops into the NPU's own.
    npu_op_count: int
    # An estimate from its memory plan: the host cannot load the compiled file.
    arena_bytes: int


@dataclass(frozen=True)
class Compiler:
    # The full name of the accelerator that was asked for, or of the default one.
    accelerator: Callable[[str | None], str]
    compile: Callable[[Path, str], Compiled]
    # Its file is saved beside the model, with this after the stem.
    suffix: str
