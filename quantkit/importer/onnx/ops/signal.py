"""Fourier transforms, as products with a constant basis, which run on every target."""

import numpy as np

from quantkit.importer.onnx.ops.convolution import convolve
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.onnx.ops.windows import AxisWindow
from quantkit.importer.values.arithmetic import mul
from quantkit.importer.values.indexing import along
from quantkit.importer.values.layout import move_axis, reshape, unsqueeze
from quantkit.importer.values.products import dense
from quantkit.importer.values.value import Value, check_foldable, known, static


def _basis(length: int, samples: int, parts: int, onesided: bool) -> Value:
    """Indexed by (frequency, real or imaginary) as one axis, then sample, then the input's part."""
    check_foldable([length, samples, 4])
    frequencies = np.arange(length // 2 + 1 if onesided else length)
    waves = np.exp(-2j * np.pi * np.outer(frequencies, range(samples)) / length)
    waves *= np.arange(samples) < length
    products = waves[:, :, None] * np.array([1, 1j])[:parts]
    return known(np.stack([products.real, products.imag], 1).reshape(-1, samples, parts))


@translates("DFT", limits="forward, with constant length and axis")
def _dft(call: OnnxCall) -> Value:
    x = call[0]
    axis = x.axis(call.constant(2).item() if call.optional(2) else call.attribute("axis", -2))
    x = move_axis(x, axis, -2)
    samples, parts = static(x.shape[-2:], "the signal's length")
    length = call.constant(1).item() if call.optional(1) else samples
    basis = _basis(length, samples, parts, call.attribute("onesided"))
    flat = reshape(x, [*x.shape[:-2], samples * parts])
    spectrum = dense(flat, reshape(basis, [basis.shape[0], samples * parts]))
    return move_axis(reshape(spectrum, [*x.shape[:-2], basis.shape[0] // 2, 2]), -2, axis)


@translates("STFT", limits="constant frame step and length")
def _stft(call: OnnxCall) -> Value:
    x, window = call[0], call.optional(2)
    x = unsqueeze(x, [2]) if x.rank == 2 else x
    length = window.shape[0] if window else call.constant(3).item()
    length, parts = static([length, x.shape[2]], "the frame's length")
    basis = _basis(length, length, parts, call.attribute("onesided"))
    weights = move_axis(mul(basis, along(window, 1, 3)) if window else basis, 2, 1)
    frames = AxisWindow(x.shape[1], length, call.constant(1).item(), dilation=1)
    spectra = move_axis(convolve(move_axis(x, 2, 1), weights, None, [frames]), 1, 2)
    return reshape(spectra, [*spectra.shape[:2], spectra.shape[2] // 2, 2])
