"""The runtimes. Each has a module here, which only a worker that uses it imports."""

from dataclasses import dataclass

from quantkit.extras import Extra


@dataclass(frozen=True)
class Runtime:
    # Its module, and what the JSON report calls it.
    name: str
    product: str
    extra: Extra | None = None
    # It runs in one block of memory, whose size the app must choose.
    has_arena: bool = False
    several_signatures: bool = True
    # About how many times as long as LiteRT it takes on the host.
    slowdown: float = 1.0
    # It may be emulated, so it runs few samples and is not timed. It leaves some ops to the CPU.
    is_gpu: bool = False


LITERT = Runtime("litert", "LiteRT")
PAGED = Runtime("paged", "LiteRT")
GPU = Runtime("gpu", "LiteRT's GPU accelerator", slowdown=200.0, is_gpu=True)
MICRO = Runtime(
    "micro",
    "TFLite Micro",
    Extra("micro", "tflite_micro", "TFLite Micro", only_on=(("Linux", "x86_64"),)),
    has_arena=True,
    several_signatures=False,
    slowdown=100.0,
)
LITERT_LM = Runtime(
    "litert_lm",
    "LiteRT-LM",
    Extra(
        "llm",
        "litert_lm",
        "LiteRT-LM",
        only_on=(
            ("Linux", "x86_64"),
            ("Linux", "aarch64"),
            ("Darwin", "arm64"),
            ("Windows", "AMD64"),
        ),
        needed_by="Checking a .litertlm file",
        instead="write a .tflite",
    ),
)
