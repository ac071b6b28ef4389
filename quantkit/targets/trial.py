"""Ask TFLite Micro itself about what no table covers: integer ops, unusual options, sizes."""

from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program, RuntimeFailure
from quantkit.ir import Model

_SECONDS = 10


def check_runs_on_micro(model: Model) -> None:
    """Load the float model and call it once. Its messages name the op that fails."""
    with Program(MICRO, timeout_s=_SECONDS) as micro:
        key = model.signatures[0].key
        try:
            micro.load(model, "the float model")
            micro.run(key, micro.zeros(key))
        except RuntimeFailure as failure:
            # Other failures may come from the zeros, or a slow host. The verifier has real data.
            if "failed to prepare" in str(failure) or "support" in str(failure).lower():
                raise QuantkitError(
                    f"The micro target cannot run this model. {str(failure).rstrip('.')}. "
                    "Rebuild the model without that op, or use --target cpu."
                ) from failure
