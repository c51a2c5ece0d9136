"""Normalized cross-correlation over all translations, computed by FFT."""

import numpy as np
from scipy import fft

from prostate_cad.imaging.volume import Array


def compute_ncc(fixed: Array, weight: Array, moving: Array) -> Array:
    """Return the NCC, from -1 to 1, at every offset where `fixed` is entirely inside `moving`.

    Both images have channels first and a mean near zero. `weight` has the shape of one channel.
    """
    energy = _cross_correlate(weight[None], (moving**2).sum(axis=0, keepdims=True))
    # The lower bound keeps a small overlap from scoring as high as a complete one.
    energy = np.maximum(energy, energy.max() / 2) * (weight * fixed**2).sum()
    return np.asarray(_cross_correlate(weight * fixed, moving) / np.sqrt(np.maximum(energy, 1e-12)))


def _cross_correlate(fixed: Array, moving: Array) -> Array:
    fft_shape = [fft.next_fast_len(length, real=True) for length in moving.shape[1:]]
    spectrum = (fft.rfftn(fixed, fft_shape).conj() * fft.rfftn(moving, fft_shape)).sum(axis=0)
    max_offsets = np.subtract(moving.shape, fixed.shape)[1:]
    return np.asarray(fft.irfftn(spectrum, fft_shape)[tuple(slice(max_offset + 1) for max_offset in max_offsets)])
