import pytest
import torch

from hoststep._ir import Buffer, Kernel
from hoststep._kernels.noise import noise_scalars, noise_streams
from tests.backends.cpu.workload import run

BUFFERS = [Buffer(f"noise {number}", torch.int32) for number in range(3)]
KERNEL = Kernel("noise", BUFFERS, dict(zip(BUFFERS, noise_streams(), strict=False)))


def _noises(length, step):
    noises = torch.empty(len(BUFFERS), length, dtype=torch.int32)
    run(KERNEL, list(noises), noise_scalars(0, step))
    return noises


@pytest.mark.parametrize("shift", [0, 8])
def test_each_byte_is_uniform(shift):
    for noise in _noises(2**18, step=1):
        counts = (noise >> shift & 255).bincount(minlength=256)
        assert (counts - 1024).square().sum() / 1024 < 255 + 5 * 510**0.5


def test_no_stream_or_step_resembles_another_at_any_distance():
    length = 2**18
    coins = (torch.cat([_noises(length, step) for step in (1, 2)]) < 2**15) * 2.0 - 1
    spectra = torch.fft.rfft(coins)
    for row, spectrum in enumerate(spectra):
        correlations = torch.fft.irfft(spectrum * spectra[row:].conj()).abs() / length
        correlations[0, 0] = 0
        assert correlations[:, :4096].max() < 0.02
        assert correlations.max() < 0.06
