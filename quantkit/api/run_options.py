"""How samples are read, and how a model is run on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from quantkit import progress
from quantkit.api.outputs import paths_in
from quantkit.api.source import PathArgument
from quantkit.data import DataOptions, Dataset, open_dataset
from quantkit.data.options import checked_options
from quantkit.ir import Model
from quantkit.ir.running import M, check_state_fits, checked_libraries, checked_pairs, run_with


@dataclass(frozen=True)
class RunOptions:
    options: DataOptions
    state_pairs: Mapping[str, str]
    custom_op_libraries: tuple[Path, ...]

    @classmethod
    def of(
        cls,
        options: DataOptions | None,
        state_pairs: Mapping[str, str] | None,
        libraries: Sequence[PathArgument],
    ) -> "RunOptions":
        return cls(
            checked_options(options), checked_pairs(state_pairs), checked_libraries(libraries)
        )

    def applied_to(self, model: M) -> M:
        model = run_with(model, self.state_pairs, self.custom_op_libraries)
        check_state_fits(model)
        return model

    def reading_for(self, model: Model) -> "RunOptions":
        """With the normalization that a plan or `load` folded in, so that `flags` repeat it."""
        return replace(self, options=self.options.agreeing_with(model.edges.folded))

    def open(self, data: object, model: Model) -> Dataset:
        progress.report("Reading samples")
        return open_dataset(data, model, self.options)

    def flags(self) -> Iterator[str]:
        for output, fed in self.state_pairs.items():
            yield from ("--state", f"{output}={fed}")
        for library in self.custom_op_libraries:
            yield from ("--custom-op-library", str(library))
        for name, name_in_data in self.options.names.items():
            yield from ("--data-name", f"{name}={name_in_data}")
        for option in fields(self.options):
            value, flag = getattr(self.options, option.name), f"--{option.name.replace('_', '-')}"
            if option.name != "names" and value != option.default:
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                yield flag if value is True else f"{flag}={text}"


def data_for_advice(data: object) -> tuple[str | None, list[str]]:
    """The first path in `data`, and the flags for the others."""
    names = [str(path) for path in paths_in(data)]
    return next(iter(names), None), [word for name in names[1:] for word in ("--data", name)]
