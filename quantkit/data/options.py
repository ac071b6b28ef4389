"""How files become samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.errors import QuantkitError, check_choice
from quantkit.ir.edges import Normalization

CROPS = ("center", "none")
_FOLDABLE = ("preset", "mean", "std", "bgr")
_KINDS_AFFECTED = {
    **dict.fromkeys(("preset", "resize", "crop", "mean", "std", "bgr"), ("image", "TFRecord")),
    **dict.fromkeys(("sample_rate", "hop"), ("WAV",)),
}


@dataclass(frozen=True)
class Preset:
    """A family of models' image preprocessing. `mean` and `std` are in pixel values, 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    # The share of the shorter side that the centre crop keeps.
    kept: float = 1.0


PRESETS = {
    "raw": Preset(),
    "unit": Preset(std=(255.0,)),
    "signed": Preset((127.5,), (127.5,)),
    "imagenet": Preset((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), kept=0.875),
    "mobilenet": Preset((127.5,), (127.5,), kept=0.875),
    "efficientnet-lite": Preset((127.0,), (128.0,), kept=0.875),
    "caffe": Preset((103.939, 116.779, 123.68), bgr=True, kept=0.875),
    "clip": Preset((122.771, 116.746, 104.094), (68.501, 66.632, 70.323)),
}


@dataclass(frozen=True)
class DataOptions:
    """Options for reading data. Each is described in docs/data.md."""

    # Images.
    preset: str | None = None
    resize: int | None = None
    crop: str = "center"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    # WAV files.
    sample_rate: int | None = None
    hop: int | None = None
    # Any data. `names` maps an input, or "label", to its name in the data.
    names: Mapping[str, str] = field(default_factory=dict)
    max_samples: int | None = None

    def __post_init__(self) -> None:
        for option, choices in (("preset", PRESETS), ("crop", CROPS)):
            if (value := getattr(self, option)) is not None:
                check_choice(option, value, choices)
        for option in ("resize", "sample_rate", "hop", "max_samples"):
            number = getattr(self, option)
            if number is not None and (not isinstance(number, int) or number < 1):
                raise QuantkitError(f"{option} must be a whole number above 0, not {number!r}.")
        for option in ("mean", "std"):
            if (values := getattr(self, option)) is not None:
                object.__setattr__(self, option, _finite_numbers(option, values))
        if self.std is not None and min(self.std) <= 0:
            raise QuantkitError(f"std must be above 0, not {self.std}.")

    @property
    def normalizes(self) -> bool:
        return any(value is not None for value in (self.preset, self.mean, self.std))

    @property
    def normalization(self) -> Normalization:
        preset = self.preprocessing()
        return Normalization(preset.mean, preset.std, preset.bgr)

    def agreeing_with(self, folded: Normalization | None) -> "DataOptions":
        """For a model with this normalization folded in, as by a plan."""
        if folded is None or (self.normalizes and folded == self.normalization):
            return self
        if self.normalizes or self.bgr > folded.bgr:
            raise QuantkitError(
                f"The model has {folded} folded in, and the data's options say "
                f"{self.normalization}. Give the same preset for both."
            )
        return replace(self, mean=folded.mean, std=folded.std, bgr=folded.bgr)

    def unused_by(self, kind: str, folded: bool = False) -> str:
        """The names of the options that were set, but do nothing for this kind of data."""
        defaults = DataOptions()
        return ", ".join(
            option
            for option, kinds in _KINDS_AFFECTED.items()
            if kind not in kinds
            and getattr(self, option) != getattr(defaults, option)
            and not (folded and option in _FOLDABLE)
        )

    def preprocessing(self) -> Preset:
        """The preset, with the options that were given in place of its own values."""
        preset = PRESETS[self.preset or "raw"]
        # A std below 1 is PyTorch's way, for pixels from 0 to 1: nobody widens 0-255 further.
        unit = 255.0 if self.std is not None and max(self.std) < 1 else 1.0
        if self.mean is not None:
            preset = replace(preset, mean=tuple(unit * value for value in self.mean))
        if self.std is not None:
            preset = replace(preset, std=tuple(unit * value for value in self.std))
        return replace(preset, bgr=preset.bgr or self.bgr)


def checked_options(options: DataOptions | None) -> DataOptions:
    if not isinstance(options, DataOptions | None):
        raise QuantkitError("data_options must be a quantkit.DataOptions.")
    return options or DataOptions()


def _finite_numbers(option: str, values: float | tuple[float, ...]) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, [values] if isinstance(values, int | float) else values))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise QuantkitError(f"{option} must be one number, or one per channel, not {values!r}.")
    return numbers
