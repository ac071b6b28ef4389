"""Settings that every test shares."""

import os
from collections.abc import Iterator

import pytest

from quantkit.errors import QuantkitError

# Some tests import ONNX Runtime themselves, and it would report each run to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keep lowered models out of the user's cache, and the user's cache out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    """TFLite Micro is published for one platform, so its tests cannot run on the others."""
    try:
        return (yield)
    except QuantkitError as error:
        if "is published only for" in str(error):
            pytest.skip(str(error))
        raise


pytest_runtest_setup = pytest_runtest_call
