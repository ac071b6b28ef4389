import numpy as np
import pytest

from quantkit.data import open_dataset
from quantkit.ir import GraphBuilder, Model
from quantkit.ir.running import run_with
from quantkit.verifier import analyze_layers
from quantkit.verifier.layers.effects import search_effects
from quantkit.verifier.layers.matching import match_tensors
from tests.calibrator.models import fused_lstm, running_sum
from tests.verifier import models
from tests.verifier.models import chain, dense, edited, min_max, nameless, normal, samples


def errors_of(model, other=None, ranges=None, **options):
    data = samples(model, **options)
    other = other or min_max(model, data, ranges)
    return analyze_layers(model, other, data, **options).errors


def first(errors):
    return max(errors, key=lambda name: errors[name].share)


def test_added_error_is_told_from_inherited_error():
    model = chain()
    other = edited(edited(model, "second", lambda w: w * 1.1), "y", lambda w: w * 1.01)
    errors = errors_of(model, other)
    assert errors["first"].sqnr_db > 100
    assert errors["second"].inherited_db > 100
    assert errors["second"].added_db == pytest.approx(20, abs=0.01)
    assert errors["third"].inherited_db == pytest.approx(20, abs=0.01)
    assert errors["third"].added_db > 100
    assert errors["y"].added_db == pytest.approx(-20 * np.log10(0.011), abs=0.01)
    assert errors["y"].sqnr_db == pytest.approx(-20 * np.log10(0.111), abs=0.01)
    assert (errors["second"].cause, errors["second"].effect_db) == ("weights", pytest.approx(20))
    assert errors["second"].share == pytest.approx(0.1**2 / (0.1**2 + 0.011**2), abs=1e-3)


def test_a_large_error_that_never_reaches_the_output_ranks_low():
    b = GraphBuilder()
    x = b.input("x", (1, 8))
    faint = dense(b, dense(b, x, "side", 8), "faint", 8, gain=1e-3)
    model = Model.of(b.finish(b.add("ADD", [dense(b, x, "main", 8), faint], (1, 8), name="y")))
    errors = errors_of(
        model, edited(edited(model, "side", np.zeros_like), "main", lambda w: w * 1.02)
    )
    assert errors["side"].added_db < errors["main"].added_db
    assert first(errors) == "main"


def test_clipping_is_found_with_its_range_and_share():
    errors = errors_of(chain(), ranges={"second": (-0.5, 0.5)})
    assert (first(errors), errors["second"].cause) == ("second", "clipping")
    values = errors["second"].distribution
    nodes = chain().graphs[0].nodes
    real = normal(24, 8) @ nodes[0].input(1).data.T @ nodes[1].input(1).data.T
    assert (values.grid.low, values.grid.high) == pytest.approx((-0.5, 0.5), abs=0.005)
    assert values.clipped == pytest.approx(np.mean(np.abs(real) > 0.5), abs=0.02)
    assert sum(values.counts) == real.size
    assert (values.low, values.high) == pytest.approx((real.min(), real.max()), 1e-4)


def test_a_concat_that_rounds_scores_away_comes_first():
    errors = errors_of(models.detector())
    assert first(errors) == "both"
    assert errors["both"].added_db > 35 > 3 > errors["both"].effect_db


def test_a_mask_comes_first_though_its_own_sqnr_is_superb():
    errors = errors_of(models.masked())
    assert first(errors) == "masked"
    assert errors["masked"].added_db > 100


def test_a_shared_range_is_blamed_on_the_layer_that_needs_it():
    wide = (-1e9, 0)
    errors = errors_of(models.masked(), ranges={"scores": wide, "masked": wide})
    assert first(errors) == errors["scores"].harmed_by == "masked"
    assert errors["masked"].imposes_on == ("scores",)


def test_weights_that_undo_uneven_channels_are_blamed_on_those_channels():
    gains = np.logspace(-1.5, 1.5, 16, dtype=np.float32)
    errors = errors_of(models.uneven(gains))
    assert (errors["y"].cause, errors["y"].harmed_by) == ("uneven input", "spread")
    assert errors["spread"].share > 0.99
    assert errors["spread"].distribution.channel_spread > 300


def test_another_tools_rescaling_is_not_an_error():
    model = models.uneven(np.logspace(-1.5, 1.5, 16, dtype=np.float32))
    data = samples(model)
    analysis = analyze_layers(model, min_max(models.uneven(1.0), data), data)
    assert analysis.rescaled
    values = analysis.errors["spread"].distribution
    assert values.clipped < 0.01 and values.channel_spread < 10
    assert all(error.effect_db > 30 for error in analysis.errors.values())
    assert not analyze_layers(model, min_max(model, data), data).rescaled


@pytest.mark.parametrize("build", [chain, models.detector, models.masked, models.loop])
def test_names_are_not_needed(build):
    model = build()
    quantized = min_max(model, samples(model))
    named, unnamed = errors_of(model, quantized), errors_of(model, nameless(quantized))
    assert named.keys() >= {n.name for n in model.nodes() if n.outputs[0].is_float}
    assert {n: e.added_db for n, e in unnamed.items()} == {n: e.added_db for n, e in named.items()}


def test_a_name_that_moved_to_another_op_misleads_nothing():
    model = models.masked()
    other = model.copy()
    scores, total = (node.outputs[0] for node in other.graphs[0].nodes[:2])
    scores.name, total.name = total.name, scores.name
    assert {a.name: b.name for a, b in match_tensors(model, other).items()}["masked"] == "scores"


def test_a_layer_in_a_loop_is_found():
    errors = errors_of(models.loop(), ranges={"inner1": (-0.3, 0.3)})
    assert (first(errors), errors["inner1"].cause) == ("inner1", "clipping")
    assert errors["inner1"].effect_estimated
    assert sum(errors["inner1"].distribution.counts) == 24 * 3 * 8
    assert errors["inner2"].added_db > 25 > errors["inner2"].inherited_db


def test_error_carried_in_state_is_inherited():
    model = models.accumulator()
    other = edited(model, "step", lambda w: w * 1.1)
    errors = errors_of(*(run_with(m, {"next": "state"}) for m in (model, other)))
    assert errors["state"].inherited_db == pytest.approx(20, abs=0.01)
    assert errors["state"].added_db > 100
    assert errors["step"].effect_db == pytest.approx(20, abs=0.01)


def test_samples_may_differ_in_length():
    b = GraphBuilder()
    model = Model.of(b.finish(dense(b, dense(b, b.input("x", (1, -1, 8)), "hidden"), "y", 4)))
    data = open_dataset([{"x": normal(1, length, 8)} for length in (3, 7, 2)], model)
    errors = analyze_layers(model, edited(model, "hidden", lambda w: w * 1.1), data).errors
    assert errors["hidden"].effect_db == pytest.approx(20, abs=0.01)


def test_few_trials_find_the_culprit_among_thousands():
    effects = {f"layer{index}": 1e-6 for index in range(2000)} | {"layer1234": 1.0}
    trials = []

    def trial(names):
        trials.append(names)
        return sum(effects[name] for name in names)

    found = search_effects(trial, 24, dict.fromkeys(effects, 1.0))
    assert len(trials) <= 24
    assert (found["layer1234"].ratio, found["layer1234"].estimated) == (1.0, False)
    assert (found["layer7"].ratio, found["layer7"].estimated) == (pytest.approx(1e-6), True)


def test_a_fused_lstm_keeps_its_own_state():
    model = fused_lstm(steps=3)
    ((name, tensor),) = model.signatures[0].input_tensors().items()
    data = open_dataset({name: normal(6, *tensor.shape)}, model)
    lstm = model.graphs[0].nodes[0].name
    errors = analyze_layers(model, edited(model, lstm, lambda w: w * 1.1), data).errors
    assert first(errors) == lstm
    assert 15 < errors[lstm].added_db < 60 < errors[lstm].inherited_db


def test_error_kept_in_a_variable_is_inherited_by_later_steps():
    model = running_sum()
    data = samples(model)
    errors = analyze_layers(model, min_max(model, data), data).errors
    read = next(node.name for node in model.nodes() if node.op == "READ_VARIABLE")
    assert errors[read].added_db > 100 > errors[read].inherited_db
    assert errors[first(errors)].effect_db < errors[first(errors)].added_db
