"""Programs that the library was not tuned on. They count in no mean."""

from functools import partial
from math import pi

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, phasor, train, trainable
from programs.waves import voice


def qaoa_maxcut(polar: Polar, small: bool) -> Program:
    """A quantum circuit on a state vector: layers of a diagonal cost gate, then a mixer."""
    qubits, depth = (6, 2) if small else (16, 4)
    random = Random(11)
    bits = torch.arange(2**qubits)[:, None] >> torch.arange(qubits) & 1
    cut = (bits != bits[:, random.permutation(qubits)]).sum(1) + (bits != bits.roll(1, 1)).sum(1)
    cut = cut.float()
    parameters = gammas, betas = trainable(*(random.uniform(0.1, 0.6, depth) for _ in range(2)))

    def mix(state: Tensor, beta: Tensor) -> Tensor:
        """The same rotation about X on every qubit, two qubits at a time."""
        gate = torch.complex(torch.eye(2) * beta.cos(), (torch.eye(2) - 1) * beta.sin())
        gate = torch.kron(gate, gate)
        for _ in range(qubits // 2):
            state = (gate @ state.view(-1, 4).T).flatten()
        return state

    def step(cis: Map, convert: Map) -> Results:
        state = torch.full((2**qubits,), 2 ** (-qubits / 2), dtype=torch.complex64)
        for gamma, beta in zip(gammas, betas, strict=True):
            state = mix(state * cis(-gamma * cut), beta)
        probabilities = convert(state).abs() ** 2
        return train(-probabilities @ cut, parameters, probabilities)

    return Program(
        partial(step, partial(phasor, polar), as_it_is), partial(step, tp.cis, tp.to_polar)
    )


def phase_vocoder(polar: Polar, small: bool) -> Program:
    """Slows speech down without changing its pitch, and takes the gradient in the waveform."""
    batch, samples, n_fft = (2, 512, 64) if small else (4, 48000, 512)
    window, hop, rate = torch.hann_window(n_fft), n_fft // 4, 0.8
    parameters = (wave,) = trainable(voice(Random(12), batch, samples))
    times = torch.arange(0, samples // hop, rate)
    before, weight = times.long(), times % 1
    expected = torch.linspace(0, pi * hop, n_fft // 2 + 1)[:, None]

    def step(convert: Map) -> Results:
        spectrum = convert(torch.stft(wave, n_fft, hop, window=window, return_complex=True))
        early, late = spectrum[..., before], spectrum[..., before + 1]
        size = torch.lerp(early.abs(), late.abs(), weight)
        advance = torch.remainder(late.angle() - early.angle() - expected + pi, 2 * pi) - pi
        advance = F.pad((advance + expected % (2 * pi))[..., :-1], (1, 0))
        angle = spectrum[..., :1].angle() + advance.cumsum(-1)
        slow = torch.istft(polar(size, angle), n_fft, hop, window=window)
        return train(slow.square().mean(), parameters, slow)

    return Program(partial(step, as_it_is), partial(step, tp.to_polar))
