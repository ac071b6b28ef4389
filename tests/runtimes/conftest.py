from tests.front.conftest import folder, run

__all__ = ["folder", "run"]
