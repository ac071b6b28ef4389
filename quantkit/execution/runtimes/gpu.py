"""LiteRT's CompiledModel with its GPU accelerator, which computes in float16."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert.hardware_accelerator import HardwareAccelerator

from quantkit.execution.failure import RuntimeFailure, one_line
from quantkit.execution.runtimes.compiled import CompiledSession
from quantkit.execution.runtimes.stderr import captured_stderr

NO_DRIVER = (
    "LiteRT found no GPU driver, so the file cannot be verified for --target gpu. Without a GPU, "
    "install Mesa's software Vulkan driver: run `micromamba create -y -p DIR -c conda-forge "
    "mesa-lavapipe libvulkan-loader`, then set LD_LIBRARY_PATH=DIR/lib and "
    "VK_ICD_FILENAMES=DIR/share/vulkan/icd.d/lvp_icd.x86_64.json. Debian 12's mesa-vulkan-drivers "
    "is too old."
)
# LiteRT says all this only in its log.
_REGISTERED, _NO_ADAPTER = "name=GPU", re.compile(r"Failed to initialize \w+ environment")
_DECLINED = re.compile(r"not supported by GPU delegate:\n(.*?)\n(\d+|No) operations will", re.S)


def open_session(path: Path, threads: int, libraries: Sequence[Path], arena: None) -> "GpuSession":
    if libraries:
        raise RuntimeFailure("LiteRT's GPU accelerator loads no custom op library from Python.")
    return GpuSession(path, threads)


class GpuSession(CompiledSession):
    def _options(self) -> Any:
        options = super()._options()
        options.hardware_accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
        return options

    def _load(self) -> None:
        load, failures = super()._load, list[RuntimeError]()

        def attempt() -> None:
            try:
                load()
            except RuntimeError as error:
                failures.append(error)

        self._log = captured_stderr(attempt)
        # With no accelerator at all, LiteRT would run the file on the CPU in silence.
        if _REGISTERED not in self._log or _NO_ADAPTER.search(self._log):
            raise RuntimeFailure(NO_DRIVER)
        if failures:
            raise RuntimeError(f"{_errors_in(self._log)} {failures[0]}")

    def declined(self) -> dict[str, str] | None:
        """Its reason, by op. None if the GPU took every op.

        `is_fully_accelerated` cannot tell, as it counts the ops that XNNPACK takes.
        """
        lines = (line for found in _DECLINED.finditer(self._log) for line in found[1].splitlines())
        pairs = (line.partition(": ") for line in lines)
        return {op: one_line(reason) for op, _, reason in pairs} or None


def _errors_in(log: str) -> str:
    """The accelerator's own say more than those that LiteRT passes on."""
    return " ".join(line.partition("] ")[2] for line in log.splitlines() if line.startswith("E0"))
