from dataclasses import replace

import numpy as np
import pytest

from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program, lanes
from quantkit.exporter import export
from quantkit.fidelity import LIMIT_DB, Grade
from quantkit.ir import GraphBuilder, Model, Names, Signature
from quantkit.ir.running import run_with
from quantkit.verifier import reference, verify
from tests.verifier import models
from tests.verifier.models import chain, dense, edited, min_max, normal, samples, save


def unary(op):
    b = GraphBuilder()
    return Model.of(b.finish(b.add(op, [b.input("x", (1, 8))], (1, 8), name="y")))


def test_a_known_error_is_measured(tmp_path):
    model = chain()
    data, path = samples(model), save(edited(model, "y", lambda w: w * 1.01), tmp_path)
    result = verify(model, path, data)
    assert [part.sqnr_db for part in result.fidelity] == [pytest.approx(40, abs=0.01)]
    assert (result.sample_count, result.synthetic, result.warnings) == (24, False, [])
    assert (result.size, result.float_size) == (path.stat().st_size, export(model).size)
    assert result.latency_ms > 0 and result.float_latency_ms > 0 and result.peak_memory > 1e6


@pytest.mark.parametrize("how", ["paged", "litert"])
def test_a_large_model_is_measured_alike_and_timed_on_one_thread(tmp_path, monkeypatch, how):
    monkeypatch.setattr(lanes, "threads_for", lambda nodes: 2)
    monkeypatch.setattr(reference, "_WORTH_PAGING", 0 if how == "paged" else 1 << 30)
    timed, latency_ms = [], Program.latency_ms

    def watched(program, *call):
        ms = latency_ms(program, *call)
        packed = [path.stat().st_size > 0 for path in program._path.parent.glob("*.packed")]
        timed.append((program.runtime.name, program._threads_in_use, packed))
        return ms

    monkeypatch.setattr(Program, "latency_ms", watched)
    model = chain()
    result = verify(model, save(edited(model, "y", lambda w: w * 1.01), tmp_path), samples(model))
    assert [part.sqnr_db for part in result.fidelity] == [pytest.approx(40, abs=0.01)]
    assert timed == [(how, 1, [True] * (how == "paged")), ("litert", 1, [])]
    assert result.latency_ms > 0 and result.float_latency_ms > 0


def test_a_large_model_whose_inputs_decide_a_size_is_not_paged(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_WORTH_PAGING", 0)
    b = GraphBuilder()
    count = b.add("RESHAPE", [b.input("n", (1,), "int32"), np.zeros(0, np.int32)], (), "int32")
    rows = b.add("RANGE", [np.array(0, np.int32), count, np.array(1, np.int32)], (-1,), "int32")
    model = Model.of(b.finish(b.add("GATHER", [normal(9, 4), rows], (-1, 4), name="y")))
    data = open_dataset({"n": np.int32([[2], [7], [4]])}, model)
    result = verify(model, save(model, tmp_path), data)
    assert [part.sqnr_db for part in result.fidelity] == [LIMIT_DB]


def test_lost_scores_show_beside_good_boxes(tmp_path):
    model = models.detector()
    data = samples(model)
    result = verify(model, save(min_max(model, data), tmp_path), data)
    assert [part.grade for part in result.fidelity] == [Grade.GOOD, Grade.RUINED]
    assert result.worst.label == "y[4:7]"


def test_nan_is_an_error_that_names_the_output_and_sample(tmp_path):
    model, x = unary("ABS"), np.ones((5, 8), np.float32)
    x[3, 0] = -1
    with pytest.raises(QuantkitError, match="quantized model gives NaN in output 'y' for sample 3"):
        verify(model, save(unary("LOG"), tmp_path), open_dataset({"x": x}, model))
    with pytest.raises(QuantkitError, match="float model gives NaN in output 'y' for sample 3"):
        verify(unary("LOG"), save(model, tmp_path), open_dataset({"x": x}, model))


def test_a_file_that_the_runtime_refuses_is_an_error(tmp_path):
    broken = unary("CUSTOM")
    broken.graphs[0].nodes[0].custom_code = "Missing"
    with pytest.raises(QuantkitError, match=r"quantized\.tflite.*Missing"):
        verify(unary("ABS"), save(broken, tmp_path), None)


def test_synthetic_inputs_may_lie_outside_the_models_domain(tmp_path):
    model = unary("LOG")
    result = verify(model, save(model, tmp_path), None)
    assert result.synthetic and result.sample_count > 0 and result.latency_ms > 0


def test_state_is_fed_back_and_reset_between_streams(tmp_path):
    model, pairs = models.accumulator(), {"next": "state"}
    frames = [normal(6, 8), normal(9, 8)]
    files = [tmp_path / f"stream{index}.npz" for index in range(2)]
    for file, x in zip(files, frames, strict=True):
        np.savez(file, x=x)
    model = run_with(model, pairs)
    data = open_dataset(files, model)
    weights = model.graphs[0].nodes[0].input(1).data
    path = save(edited(model, "step", lambda w: w + 0.01), tmp_path)
    signal = sum(np.sum(np.cumsum(x @ weights.T, 0) ** 2) for x in frames)
    noise = sum(8 * np.sum(np.cumsum(0.01 * x.sum(1)) ** 2) for x in frames)
    result = verify(model, path, data)
    assert result.worst.sqnr_db == pytest.approx(10 * np.log10(signal / noise), abs=0.01)


def test_a_signature_with_no_samples_is_named(tmp_path):
    names, signatures = Names(), []
    for key in ("a", "b"):
        b = GraphBuilder(key, names)
        graph = b.finish(dense(b, b.input("x", (1, 8)), "y"))
        signatures.append(Signature(key, graph, {"x": 0}, {"y": 0}))
    model = Model(signatures)
    data = open_dataset({"a/x": normal(3, 8), "b/x": normal(3, 8)}, model)
    only_b = data.subset([i for i, key in enumerate(data.signatures) if key == "b"])
    result = verify(model, save(model, tmp_path), only_b)
    assert [(part.signature, part.sqnr_db) for part in result.fidelity] == [("b", LIMIT_DB)]
    assert result.warnings == ["Signature 'a' was not verified: no sample called it."]


def test_a_file_with_other_names_is_paired_by_shape(tmp_path):
    model = chain()
    other = replace(model, signatures=[Signature("main", model.graphs[0], {"in": 0}, {"out": 0})])
    assert verify(model, save(other, tmp_path), samples(model)).worst.sqnr_db == LIMIT_DB


def test_a_file_of_another_model_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match=r"has 'x' \[1, 8\].* has 'x' \[1, 4\]"):
        verify(chain(), save(chain(width=4), tmp_path), samples(chain()))


def test_separate_constants_count_toward_the_size(tmp_path):
    model = chain(width=64)
    exported = export(model, "separate")
    exported.write(tmp_path / "model.tflite")
    result = verify(model, tmp_path / "model.tflite", samples(model, 2))
    assert result.size == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert result.worst.sqnr_db > 100


def test_micro_reports_the_arena(tmp_path):
    model = chain()
    data = samples(model)
    result = verify(model, save(min_max(model, data), tmp_path), data, runtime=MICRO)
    assert 25 < result.worst.sqnr_db < 60
    assert 0 < result.arena_bytes < 20_000
