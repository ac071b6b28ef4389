"""Write each case's source, samples and true results, and lower it, in one TensorFlow process."""

import json
import shutil
import zlib
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import keras
import keras_cases
import numpy as np
import tensorflow as tf
import tensorflow_cases

from quantkit import QuantkitError
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.importer.lowering import child, parent
from quantkit.importer.lowering.job import ANSWER_FILE, JOB_FILE, Answer, Job

CASES = {
    f"{group}.{name}": case
    for group, cases in {
        "layers": keras_cases.LAYERS,
        "activations": keras_cases.ACTIVATIONS,
        "signal": tensorflow_cases.SIGNAL,
        "resize": tensorflow_cases.RESIZE,
        "math": tensorflow_cases.MATH,
    }.items()
    for name, case in sorted(cases.items())
}
_CALIBRATION_SAMPLES, _TEST_SAMPLES = 100, 32
LEFT_OUT = {
    "keras.layers": keras_cases.LAYERS_LEFT_OUT,
    "tf.signal": tensorflow_cases.SIGNAL_LEFT_OUT,
    "tf.math": tensorflow_cases.MATH_LEFT_OUT,
}


def lower(folder: Path) -> None:
    """Leave a float TARGET.tflite for each target, or TARGET.refused with the reason."""
    source = next(folder.glob("source*"), None) if (folder / "expected.npz").exists() else None
    source = source or _write_source(folder)
    for target in ("cpu", "micro"):
        for old in folder.glob(f"{target}.*"):
            old.unlink()
    for target in ("cpu", "micro"):
        if target == "micro" and source.is_dir():
            # Its shapes were fixed already.
            lowered = next(folder.glob("cpu.*"))
            shutil.copy(lowered, lowered.with_stem(target))
            continue
        try:
            with mock.patch.object(parent, "_ask", _answer_here):
                model = load_model(source, static=target == "micro")
            export(model).write(folder / f"{target}.tflite")
        except QuantkitError as error:
            (folder / f"{target}.refused").write_text(str(error).replace(str(source), "The model"))


def _answer_here(job: Job, folder: Path) -> Answer:
    """What quantkit's child process does, without the seconds that it takes to start."""
    (folder / JOB_FILE).write_text(json.dumps(asdict(job)))
    child.serve(folder)
    return Answer(**json.loads((folder / ANSWER_FILE).read_text()))


def _write_source(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    case, seed = CASES[folder.name], zlib.crc32(folder.name.encode())
    rng = np.random.default_rng(seed)
    calibration, test = (
        {f"x{n}": x.draw(rng, count) for n, x in enumerate(case.inputs)}
        for count in (_CALIBRATION_SAMPLES, _TEST_SAMPLES)
    )
    if folder.name.startswith(("layers.", "activations.")):
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        model, source = keras_cases.build(case, rng), folder / "source.keras"
        model.save(source)
        results = [model(tf.nest.map_structure(tf.constant, test), training=False)]
    else:
        function, source = tensorflow_cases.build(case), folder / "source"
        tf.saved_model.save(tf.Module(), source, signatures=function)
        samples = zip(*test.values(), strict=True)
        results = [function(*(tf.constant(x[None]) for x in sample)) for sample in samples]
    np.savez(folder / "calib.npz", **calibration)
    np.savez(folder / "test.npz", **test)
    expected = {name: np.concatenate([ys[name] for ys in results]) for name in results[0]}
    np.savez(folder / "expected.npz", **expected)
    return source
