"""The values that options take. The command line reads these before anything heavy is imported."""

EFFORTS = ("fast", "standard", "max")
# The better verdict first.
REQUIREMENTS = ("good", "fair")
IO_TYPES = ("float", "int8", "uint8", "int16")
GOALS = ("latency", "size")
CONSTANTS = ("inline", "appended", "separate")
LAYOUTS = ("nhwc",)
