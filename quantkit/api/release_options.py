"""The oldest runtime that must run the file, and another Python to verify it on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantkit.api.delivery import Delivery
from quantkit.api.source import PathArgument
from quantkit.errors import QuantkitError, check_choice
from quantkit.execution.guest.program import Guest
from quantkit.exporter.releases.history import KNOWN, NEWEST, Release
from quantkit.ir import Model
from quantkit.targets.older import OlderTarget


@dataclass(frozen=True)
class ReleaseOptions:
    oldest: Release | None
    guest: Guest | None

    @classmethod
    def of(
        cls, oldest_runtime: str | None, python: PathArgument | None, delivery: Delivery
    ) -> "ReleaseOptions":
        given = {"--oldest-runtime": oldest_runtime, "--runtime-python": python}
        for flag in (flag for flag, value in given.items() if value is not None):
            if delivery.target.name != "cpu":
                raise QuantkitError(
                    f"{flag} is for LiteRT's releases on a CPU. What older ones run for --target "
                    f"{delivery.target.name} is not known. Leave out one of the two."
                )
            if delivery.constants == "separate" and given[flag] != NEWEST.name:
                raise QuantkitError(
                    f"With {flag}, the file must load in an Interpreter, which takes no separate "
                    "constants. Use --constants inline or appended."
                )
        if oldest_runtime is not None:
            check_choice("oldest runtime", oldest_runtime, KNOWN)
        oldest = KNOWN.get(oldest_runtime or "")
        guest = None if python is None else Guest.at(python)
        if oldest and guest and not (guest.release and guest.release >= oldest):
            raise QuantkitError(
                f"--runtime-python {guest.python} has {guest}, which is older than "
                f"--oldest-runtime {oldest.name}. Give a Python that has that release"
                + (f", or use --oldest-runtime {guest.release.name}." if guest.release else ".")
            )
        return cls(oldest, guest)

    def narrowing(self, delivery: Delivery, per_tensor: bool) -> Delivery:
        if self.oldest is None:
            return delivery
        return replace(delivery, target=OlderTarget.of(self.oldest, per_tensor))

    def check(self, model: Model) -> None:
        if self.guest and model.custom_op_libraries:
            raise QuantkitError(
                "--runtime-python loads no --custom-op-library, as one is built for a single "
                "runtime. Leave out --runtime-python."
            )

    def notes(self) -> list[str]:
        if not (self.oldest and self.guest) or self.guest.release == self.oldest:
            return []
        return [f"{self.oldest} itself was not run: --runtime-python has the later {self.guest}."]

    def flags(self) -> Iterator[str]:
        if self.oldest:
            yield from ("--oldest-runtime", self.oldest.name)
        if self.guest:
            yield from ("--runtime-python", self.guest.python)
