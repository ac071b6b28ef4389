"""The onnx package's node tests, and the tables that docs/onnx.md makes of the code."""

import onnx

from quantkit.importer.onnx.ops import EXPANDED, TRANSLATORS
from quantkit.importer.onnx.ops.contributed import CONTRIBUTED
from tests.onnx_import import tables
from tests.onnx_import.backend import node_cases, run_cases


def test_node_tests_pass_or_are_refused_with_a_reason(tmp_path):
    outcomes = list(run_cases(node_cases(), tmp_path))
    assert [(o.name, o.detail) for o in outcomes if o.verdict == "wrong"] == []
    # That reason is for malformed nodes. For these valid ones it would hide a bug of ours.
    assert [(o.name, o.detail) for o in outcomes if "do not fit together" in o.detail] == []
    assert sum(outcome.verdict == "passed" for outcome in outcomes) >= 600
    documented = tables.section("backend tests")[1]
    if f"onnx {onnx.__version__} " in documented:
        assert documented == tables.backend_table(outcomes)


def test_the_op_table_is_current():
    assert tables.section("ops")[1] == tables.op_table(), tables.__doc__


def test_each_op_has_a_schema_and_one_translation():
    unknown = {op for op in (*TRANSLATORS, *EXPANDED) if not onnx.defs.has(op)}
    assert unknown == {op for _, op in CONTRIBUTED if not onnx.defs.has(op)}
    assert not EXPANDED & TRANSLATORS.keys()
