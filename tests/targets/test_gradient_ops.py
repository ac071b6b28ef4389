"""Each op that refinement follows is in TensorFlow what it is in LiteRT."""

import numpy as np
import pytest
import tensorflow as tf

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.gradients.ops import ACTIVATIONS, SPELLINGS
from tests.targets.cases import CASES

SPELLED = [case for case in CASES if case.op in SPELLINGS and set(case.outputs) == {"float32"}]


@pytest.mark.parametrize("case", SPELLED, ids=str)
def test_values(case):
    model, (feed,) = case.model(), case.feeds(1)
    (signature,), (node,) = model.signatures, model.nodes()
    expected = LiteRTSession(export(model).to_bytes()).run(signature.key, feed)
    given = {tensor: tf.constant(feed[name]) for name, tensor in signature.input_tensors().items()}
    results = SPELLINGS[node.op](node, *(t and given.get(t, t.data) for t in node.inputs))
    found = dict(zip(node.outputs, tf.nest.flatten(results), strict=True))
    for name, tensor in signature.output_tensors().items():
        values = ACTIVATIONS[node.activation](found[tensor]).numpy()
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-3, strict=True)


def test_every_op_has_a_case():
    assert set(SPELLINGS) - {case.op for case in SPELLED} == set()
