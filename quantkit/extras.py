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
    # The systems and processors that it is published for, if not all.
    only_on: tuple[tuple[str, str], ...] = ()
    other_modules: tuple[str, ...] = ()
    needed_by: str = "This target"
    # What to do on any other machine.
    instead: str = "use --target cpu"

    def is_installed(self) -> bool:
        return all(find_spec(module) is not None for module in (self.module, *self.other_modules))

    def require(self) -> None:
        if self.is_installed():
            return
        here = platform.system(), platform.machine()
        if self.only_on and here not in self.only_on:
            raise QuantkitError(
                f"{self.needed_by} needs {self.product}, which is published only for "
                f"{', '.join(map(' on '.join, self.only_on))}, and this is {' on '.join(here)}. "
                f"Run quantkit on such a machine or in a container for one, or {self.instead}."
            )
        raise QuantkitError(
            f"{self.needed_by} needs {self.product}, which is not installed. Install the "
            f'"{self.name}" extra: in quantkit\'s folder, run pip install ".[{self.name}]".'
        )


LLM = Extra(
    "llm",
    "tokenizers",
    "a set of packages for checkpoints and text",
    other_modules=("safetensors", "ml_dtypes", "jinja2", "litert_lm_builder"),
    needed_by="A language model",
)
