"""The optional packages, and what to say when one is missing."""

import platform
from dataclasses import dataclass
from importlib.util import find_spec

from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Extra:
    name: str
    module: str
    product: str
    # The one system and processor that it is published for.
    only_on: tuple[str, str] | None = None

    def require(self) -> None:
        if find_spec(self.module) is not None:
            return
        here = platform.system(), platform.machine()
        if self.only_on and here != self.only_on:
            raise QuantkitError(
                f"This target needs {self.product}, which is published only for "
                f"{' on '.join(self.only_on)}, and this is {' on '.join(here)}. Run quantkit on "
                "such a machine or in a container for one, or use --target cpu."
            )
        raise QuantkitError(
            f"This target needs {self.product}, which is not installed. Install the "
            f'"{self.name}" extra: in quantkit\'s folder, run pip install ".[{self.name}]".'
        )
