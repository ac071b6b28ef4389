import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile
from scipy.signal import resample_poly

from quantkit.data import DataOptions, open_dataset
from quantkit.errors import QuantkitError
from quantkit.ir.running import run_with
from tests.data.models import fed, labels, taking, with_state

PCM = np.random.default_rng(0).integers(-20_000, 20_000, 1000, np.int16)
WAVE = PCM / np.float32(32768)


def test_each_file_is_a_stream_of_windows(tmp_path):
    for name, pcm in (("no/a.WAV", PCM), ("yes/b.wav", PCM[:100]), ("yes/c.wav", PCM[:0])):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        wavfile.write(tmp_path / name, 8000, pcm)
    model, pairs = with_state((-1, 300))
    dataset = open_dataset(tmp_path, run_with(model, pairs))
    expected = np.concatenate([WAVE[:900], WAVE[:100], np.zeros(200, np.float32)])
    assert_array_equal(fed(dataset), expected.reshape(4, 300), strict=True)
    assert dataset.streams == labels(dataset) == [0, 0, 0, 1]


def test_hop_whole_files_and_integer_inputs(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, PCM)
    hopped = open_dataset(tmp_path, taking(x=(1, 600, 1)), DataOptions(hop=400))
    assert_array_equal(fed(hopped)[..., 0], [WAVE[:600], WAVE[400:]])
    assert_array_equal(fed(open_dataset(tmp_path, taking(x=(-1, -1)))), WAVE[None])
    assert_array_equal(fed(open_dataset(tmp_path, taking("int16", x=(-1,)))), PCM, strict=True)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "PCM_32", "FLOAT"])
def test_any_depth_and_stereo(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", np.stack([WAVE, WAVE / 2], 1), 8000, subtype)
    assert_allclose(fed(open_dataset(tmp_path, taking(x=(1, 1000))))[0], WAVE * 0.75, atol=0.01)


@pytest.mark.parametrize("rate", [8000, 44_100, 48_000])
def test_windows_equal_those_of_the_whole_file_resampled(tmp_path, rate):
    wavfile.write(tmp_path / "a.wav", rate, np.tile(PCM, 5))
    found = fed(open_dataset(tmp_path, taking(x=(1, 97)), DataOptions(sample_rate=16_000))).ravel()
    expected = resample_poly(np.tile(WAVE, 5), 16_000, rate)
    assert len(found) == len(expected) // 97 * 97
    assert_allclose(found, expected[: len(found)], atol=1e-5)


def test_bad_files_are_named(tmp_path):
    model = taking(x=(1, 100))
    wavfile.write(tmp_path / "a.wav", 8000, PCM)
    wavfile.write(tmp_path / "b.wav", 16_000, PCM)
    with pytest.raises(QuantkitError, match=r"b\.wav is at 16000 Hz.*--sample-rate"):
        open_dataset(tmp_path, model)
    whole = (tmp_path / "a.wav").read_bytes()
    for content in (whole[:500], b"", whole[:12] + bytes(len(whole))):
        (tmp_path / "b.wav").write_bytes(content)
        with pytest.raises(QuantkitError, match=r"Cannot read .*b\.wav"):
            open_dataset(tmp_path, model)
    with pytest.raises(QuantkitError, match="mono waveform"):
        open_dataset(tmp_path / "a.wav", taking(x=(1, 49, 10, 1)))
