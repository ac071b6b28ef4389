import numpy as np
import pytest

import quantkit
from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, MICRO, Program
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, check
from quantkit.passes import prune
from quantkit.passes.list_writes import fuse_list_writes
from quantkit.targets import target_named
from tests.execution.models import KEY, saved


def _list_write(skip: int = 1) -> Model:
    """concat(items[:i], item, items[i + skip:]), as TensorFlow lowers it."""
    builder = GraphBuilder()
    items, item = builder.input("items", (4, 2)), builder.input("item", (1, 2))
    i = builder.input("i", (), "int32")

    def bound(index, rest):
        vector = builder.add("RESHAPE", [index, np.int32([1])], (1,), "int32")
        return builder.add("CONCATENATION", [vector, np.int32([rest])], (2,), "int32", axis=0)

    resume = builder.add("ADD", [i, np.int32(skip)], (), "int32")
    before = builder.add("SLICE", [items, np.int32([0, 0]), bound(i, -1)], (-1, 2), name="before")
    after = builder.add("SLICE", [items, bound(resume, 0), np.int32([-1, -1])], (-1, 2))
    joined = builder.add("CONCATENATION", [before, item, after], (5 - skip, 2), name="y", axis=0)
    return Model.of(builder.finish(joined))


@pytest.mark.parametrize("target", ["micro", "ethos-u"])
def test_sizes_that_change_at_run_time_are_refused(target):
    with pytest.raises(QuantkitError, match=r"SLICE at 'before' and 1 more \(its output's size"):
        target_named(target).check_model(_list_write())


@pytest.mark.parametrize("runtime", [LITERT, MICRO], ids=lambda runtime: runtime.name)
def test_a_fused_write_has_fixed_sizes_and_the_same_result(runtime, tmp_path):
    model = _list_write()
    assert fuse_list_writes(model) and prune(model)
    check(model, "fuse_list_writes")
    target_named("micro").check_model(model)
    items = np.arange(8, dtype=np.float32).reshape(4, 2)
    with Program(runtime) as session:
        session.load_file(saved(model, tmp_path))
        for i in range(4):
            y = session.run(KEY, {"items": items, "item": -np.ones((1, 2)), "i": np.int32(i)})["y"]
            np.testing.assert_array_equal(y, np.where(np.arange(4)[:, None] == i, -1, items))


def test_an_insertion_is_left_alone():
    assert not fuse_list_writes(_list_write(skip=0))


def test_a_model_loaded_for_no_target_is_still_fit_for_micro(tmp_path):
    model = quantkit.load(saved(_list_write(), tmp_path))
    result = quantkit.quantize(model, recipe="float", target="micro")
    ops = {node.op for node in read_tflite(result.to_bytes()).nodes()}
    assert "DYNAMIC_UPDATE_SLICE" in ops and "SLICE" not in ops
