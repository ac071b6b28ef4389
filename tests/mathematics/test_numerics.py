import numpy as np
import pytest

from quantkit import numerics


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_any_interval_round_trips_within_a_step_and_zero_is_exact(dtype, symmetric):
    generator = np.random.default_rng(0)
    for _ in range(300):
        low, high = np.sort(generator.normal(size=2) * 10.0 ** generator.integers(-8, 8, 2))
        scale, zero_point = numerics.activation_parameters((low, high), dtype, symmetric)
        values = np.float32([0, *generator.uniform(low, high, 20), low, high])
        result = numerics.round_trip(values, scale, zero_point, dtype)
        assert result.dtype == np.float32
        assert result[0] == 0
        assert np.abs(result - values).max() <= 0.76 * scale
        assert zero_point == 0 or not (symmetric or dtype == "int16")
        integers = numerics.quantize(values, np.float32(scale), zero_point, dtype)
        assert integers.dtype == dtype
        assert np.array_equal(
            (integers.astype(np.float32) - zero_point) * np.float32(scale), result
        )


@pytest.mark.parametrize("interval", [(0, 0), (0, 1e-44), (-np.inf, np.inf), (-3e38, 3e38)])
def test_extreme_intervals_get_a_normal_scale(interval):
    scale, zero_point = numerics.activation_parameters(interval, "int8")
    assert np.finfo(np.float32).tiny < scale**2
    assert np.isfinite(np.float32(scale) * 255)
    assert -128 <= zero_point <= 127


def test_a_bias_saturates_and_keeps_its_sign():
    integers = numerics.quantize(np.float32([3e9, -3e9]), 1.0, 0, "int32")
    assert integers.tolist() == [2**31 - 1, -(2**31)]


def test_block_scales_survive_float16_and_bfloat16():
    wanted = np.geomspace(2.0**-17, 6e4, 1000).astype(np.float32)
    scale = numerics.block_scale(wanted)
    assert np.array_equal(scale.astype(np.float16).astype(np.float32), scale)
    assert not (scale.view(np.uint32) & 0xFFFF).any()
    assert np.all((wanted <= scale) & (scale <= wanted * 1.008))
