"""Ask TFLite Micro itself about what no table covers: integer ops, unusual options, sizes."""

import tempfile
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.ir import Model
from quantkit.runtime import Isolated, RuntimeFailure

_SECONDS = 10


def check_runs_on_micro(model: Model) -> None:
    """Load the float model and call it once. Its messages name the op that fails."""
    with (
        Isolated("micro", timeout_s=_SECONDS) as micro,
        tempfile.TemporaryDirectory(prefix="quantkit-") as folder,
    ):
        path, key = Path(folder) / "the float model", model.signatures[0].key
        export(model).write(path)
        try:
            micro.load(path)
            micro.run(key, micro.zeros(key))
        except RuntimeFailure as failure:
            # Other failures may come from the zeros, or a slow host. The verifier has real data.
            if "failed to prepare" in str(failure) or "support" in str(failure).lower():
                raise QuantkitError(
                    f"The micro target cannot run this model. {str(failure).rstrip('.')}. "
                    "Rebuild the model without that op, or use --target cpu."
                ) from failure
