"""The public names, used from Python."""

from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.data import Share, Splits, open_dataset
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from tests.front import models


def test_every_public_name_resolves():
    assert all(getattr(quantkit, name).__name__ == name for name in dir(quantkit))
    assert not hasattr(quantkit, "rewrite")


def test_a_loaded_model_serves_many_runs_and_is_not_changed(folder):
    model = quantkit.load("model.tflite")
    before = export(model).to_bytes()
    calibrator = quantkit.Calibrator(model)
    for batch in np.split(models.samples(64), 4):
        calibrator.observe(batch)
    wide = quantkit.quantize(model, stats=calibrator.statistics(), recipe="int16x8")
    first = quantkit.quantize(model, models.samples(64))
    assert export(model).to_bytes() == before

    assert first.save("q.tflite") == [Path("q.tflite")]
    assert (folder / "q.tflite").read_bytes() == first.to_bytes() != wide.to_bytes()
    assert first.report.size == len(first.to_bytes())
    assert first.to_bytes() == quantkit.quantize("model.tflite", models.samples(64)).to_bytes()
    # The temporary file that was verified is gone by now.
    assert "<iframe" in first.report._repr_html_()
    with pytest.raises(quantkit.QuantkitError, match="one of the inputs"):
        first.save(folder / "model.tflite")


def test_held_out_samples_reach_the_verifier_and_not_the_ranges(folder):
    def input_scale(spiked):
        x = models.samples(100)
        x[spiked] *= 50
        result = quantkit.quantize("model.tflite", x, effort="fast", io="int8")
        return read_tflite(result.to_bytes()).graphs[0].inputs[0].quantization.scale[0], result

    held = open_dataset(models.samples(100), quantkit.load("model.tflite"))
    scale, result = input_scale(
        [sample.index for sample in Splits.of(held, Share(0.1, 32, 512, wanted=12)).hold]
    )
    assert scale == pytest.approx(2 / 255, rel=0.02)
    assert result.report.sqnr_db < 15


def test_a_generator_is_read_once(folder):
    result = quantkit.quantize("model.tflite", iter(models.samples(50)), effort="fast")
    assert "on 5 held-out samples" in repr(result)


def test_a_recipe_that_fits_nothing_is_verified_on_every_sample(folder):
    result = quantkit.quantize("model.tflite", models.samples(50), recipe="fp16")
    assert "on 50 held-out samples" in repr(result)
    assert 55 < result.report.sqnr_db < 90


def test_a_loaded_model_gets_fixed_shapes_for_micro(folder):
    models.write(models.classifier(batch=-1), folder / "model.tflite")
    model = quantkit.load("model.tflite")
    result = quantkit.quantize(model, models.samples(50), target="micro", effort="fast")
    assert "on this host's TFLite Micro" in repr(result)
    assert model.graphs[0].inputs[0].shape == (-1, 32)


def test_dask_gives_the_same_file(folder):
    files = [
        quantkit.quantize("model.tflite", "data.npz", effort="fast", workers=workers).to_bytes()
        for workers in (None, 1)
    ]
    assert files[0] == files[1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (object(), {}, "Save it first"),
        ("model.tflite", {"target": "tpu"}, "Use cpu, gpu, micro, ethos-u"),
        ("model.tflite", {"effort": 3}, "Use fast, standard, max"),
        ("model.tflite", {"io": np.int8}, "Use float, int8"),
        ("model.tflite", {"recipe": {"rule": []}}, "a .toml file"),
        ("model.tflite", {"stats": {}}, "Calibrator.statistics"),
        ("model.tflite", {"max_size": "4MB"}, "finite number"),
        ("model.tflite", {"input_shapes": (1, 32)}, "maps names to shapes"),
        ("model.tflite", {"data_options": {"preset": "unit"}}, "DataOptions"),
        ("model.tflite", {"max_drop": 1, "eval_data": "data.npz", "metric": "f1"}, "functions"),
    ],
)
def test_a_wrong_argument_is_explained(folder, model, options, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(model, "data.npz", **options)


def test_import_options_belong_to_load(folder):
    with pytest.raises(quantkit.QuantkitError, match="already loaded"):
        quantkit.quantize(quantkit.load("model.tflite"), input_shapes={"x": (1, 32)})
