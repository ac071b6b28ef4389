"""Every name, keyword, flag and JSON key that was released is still there. More may be added."""

import json

import pytest

from tests.released.outcomes import RELEASES
from tests.released.surface import SECTIONS, survey


@pytest.mark.parametrize("section", SECTIONS)
def test_what_was_released_is_still_there(section, tmp_path):
    if section == "npu_json_keys":
        pytest.importorskip("tflite_micro")
        pytest.importorskip("ethosu.vela")
    found = survey(section, tmp_path)
    assert RELEASES
    for release in RELEASES:
        released = json.loads((release / "surface.json").read_text()).get(section, {})
        assert [name for name in released if name not in found] == []
        known = [name for name in released if None not in (released[name], found[name])]
        assert {name: found[name] for name in known} == {name: released[name] for name in known}
