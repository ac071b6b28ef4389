"""The values that options take. The command line reads these before anything heavy is imported."""

from collections.abc import Collection

from quantkit.errors import QuantkitError

TARGET_NAMES = ("cpu", "micro", "ethos-u")
EFFORTS = ("fast", "standard", "max")
IO_TYPES = ("float", "int8", "uint8", "int16")
GOALS = ("latency", "size")
CONSTANTS = ("inline", "appended", "separate")
LAYOUTS = ("nhwc",)


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantkitError(f"There is no {option} {value!r}. Use {', '.join(choices)}.")
