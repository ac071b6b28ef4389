import numpy as np
import pytest

from quantkit.data import data_warnings, open_dataset
from quantkit.ir import GraphBuilder, Model
from quantkit.ir.running import run_with
from tests.data.models import taking, values, with_signatures, with_state

MODEL = taking(x=(1, 4))
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), np.uint8)


def warnings(data, model=MODEL):
    return data_warnings(open_dataset(data, model), model)


def test_good_data_gives_no_warning():
    x = values(1000, 4)
    x[3], x[5] = 0, x[4]
    assert warnings(x) == []
    assert warnings(values(100, 1), taking(x=(1, 1))) == []


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (values(5, 4), "Only 5 samples"),
        (np.zeros((50, 4)), "50 of the 50 samples examined are constant"),
        (np.concatenate([values(700, 4), np.ones((300, 4))]), "are constant"),
        (np.tile(values(10, 4), (5, 1)), "sample 10 equals sample 0"),
        (np.repeat(values(2000, 4), 2, 0), "sample 1 equals sample 0"),
    ],
)
def test_usual_mistakes(data, text):
    (warning,) = warnings(data)
    assert text in warning


def test_a_stream_may_hold_silence():
    x = np.concatenate([np.zeros((30, 4)), values(70, 4)])
    model, pairs = with_state((1, 4))
    assert data_warnings(open_dataset(x, run_with(model, pairs)), model) == []
    assert len(warnings(x)) == 1


def test_a_signature_without_samples():
    (warning,) = warnings({"a/x": values(50, 4)}, with_signatures(a=MODEL, b=taking(x=(1, 4))))
    assert warning.startswith("Signature 'b': The data has no samples")


def classifier(weight_scale=1.0, op=None, constant=None):
    builder = GraphBuilder()
    x = builder.input("x", (1, 4, 4, 3))
    if op:
        x = builder.add(op, [x, np.float32(constant)], x.shape)
    weights = values(8, 3, 3, 3) * np.float32(weight_scale / 27**0.5)
    return Model.of(builder.finish(builder.add("CONV_2D", [x, weights, None], (1, 4, 4, 8))))


def test_pixels_are_flagged_only_for_a_model_that_does_not_scale_them():
    for model in (classifier(), classifier(op="SUB", constant=0.5)):
        (warning,) = warnings(PIXELS, model)
        assert "'x' has values from 0 to 255" in warning
    assert warnings(PIXELS / 255, classifier()) == []
    for model in (classifier(1 / 64), classifier(1, "MUL", 1 / 255), classifier(1, "DIV", 255)):
        assert warnings(PIXELS, model) == []
