import numpy as np
from numpy.testing import assert_array_equal

from quantkit.data import synthetic_dataset
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from tests.data.models import fed, taking, values, with_signatures


def test_samples_are_seeded_and_distinct_for_every_signature():
    model = with_signatures(a=taking(x=(-1, -1, 3)), b=taking("int64", mask=(1, 4)))
    dataset = synthetic_dataset(model, 2)
    assert dataset.signatures == ["a", "a", "b", "b"]
    x = fed(dataset.subset([0, 1]))
    assert (x.shape, x.dtype) == ((2, 16, 3), np.float32)
    assert (x[0] != x[1]).all()
    assert_array_equal(fed(synthetic_dataset(model, 2).subset([1])), x[1:])
    assert_array_equal(fed(dataset.subset([2]), "mask"), np.ones((1, 4), np.int64), strict=True)


def test_ids_cover_their_table_and_run():
    builder, table = GraphBuilder(), values(7, 2)
    ids = builder.add("CAST", [builder.input("x", (1, 50))], (1, 50), "int32")
    model = Model.of(builder.finish(builder.add("GATHER", [table, ids], (1, 50, 2), name="y")))
    dataset, session = synthetic_dataset(model, 2), LiteRTSession(export(model).to_bytes())
    assert set(fed(dataset).ravel()) == set(range(7))
    for sample in dataset:
        found = session.run(sample.signature, sample.feed)["y"]
        assert_array_equal(found, table[sample.feed["x"].astype(int)])
