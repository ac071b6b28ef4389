import pytest

from quantkit.execution import Program, RuntimeFailure
from quantkit.execution.runtimes import GPU
from tests.planner.kit import mlp


@pytest.fixture(scope="session")
def gpu():
    """Skips the test where there is no driver."""
    with Program(GPU) as program:
        try:
            program.load(mlp(4, 1))
        except RuntimeFailure as failure:
            if "found no GPU driver" not in str(failure):
                raise
            pytest.skip(str(failure))
        yield program
