"""Audio and optics."""

from functools import partial
from math import pi

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, phasor, train, trainable


def voice(random: Random, batch: int, samples: int) -> Tensor:
    """A gliding harmonic tone over a noise floor, 16 kHz."""
    t = torch.arange(samples) / 16000
    cycles = random.uniform(100, 220, batch, 1) * (t + 0.1 * t * t)
    tone = sum(torch.sin(2 * pi * k * cycles) / k for k in range(1, 9))
    return 0.2 * tone + random.normal(batch, samples, std=0.02)


def speech_magphase(polar: Polar, small: bool) -> Program:
    """MP-SENet / CMGAN front end and losses: compress, mask, correct the phase, resynthesise.

    The network is a per-frequency stand-in, so this overstates the complex share of a real model.
    """
    batch, samples, n_fft = (2, 1024, 64) if small else (4, 32000, 400)
    random, window, hop, power = Random(9), torch.hann_window(n_fft), n_fft // 4, 0.3
    clean = voice(random, batch, samples)
    noisy = clean + random.normal(batch, samples, std=0.1)
    parameters = slope, offset, twist = trainable(
        *(random.normal(n_fft // 2 + 1, 1, std=0.3) for _ in range(3))
    )

    def analyse(wave: Tensor, convert: Map) -> tuple[Tensor, Tensor]:
        spectrum = convert(torch.stft(wave, n_fft, hop, window=window, return_complex=True))
        return spectrum.abs() ** power, spectrum.angle()

    def step(convert: Map, before_loss: Map) -> Results:
        (size, angle), (true_size, true_angle) = analyse(noisy, convert), analyse(clean, convert)
        size, angle = size * 2 * torch.sigmoid(slope * size + offset), angle + twist * size
        wave = torch.istft(
            polar(size ** (1 / power), angle), n_fft, hop, window=window, length=samples
        )
        miss = torch.remainder(angle - true_angle + pi, 2 * pi) - pi
        spectra = polar(size, angle), polar(true_size, true_angle)
        guess, truth = (torch.view_as_real(before_loss(spectrum)) for spectrum in spectra)
        loss = (
            F.mse_loss(size, true_size)
            + 0.3 * miss.abs().mean()
            + 0.2 * F.l1_loss(wave, clean)
            + 0.2 * F.mse_loss(guess, truth)
        )
        return train(loss, parameters, wave)

    return Program(partial(step, as_it_is, as_it_is), partial(step, tp.to_polar, tp.cart))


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


def free_space(
    polar: Polar, n: int, distance: float, pitch: float = 6.4e-6, wavelength: float = 520e-9
) -> Tensor:
    """The angular-spectrum transfer function. Its angle is about 1.2e7 radians per metre."""
    f = torch.fft.fftfreq(n, pitch, dtype=torch.float64)
    f2 = f[:, None] ** 2 + f**2
    angle = 2 * pi * distance * torch.sqrt(wavelength**-2 - f2)
    return polar((f2 < (0.45 / pitch) ** 2).float(), angle.float())


def hologram_sgd(polar: Polar, small: bool) -> Program:
    """Neural holography's SGD: fit a phase-only modulator through zero-padded propagation."""
    n, random = 16 if small else 384, Random(10)
    transfer, target = free_space(polar, 2 * n, 0.2), random.uniform(0, 1, n, n)
    parameters = modulator, gain = trainable(random.angles(n, n), torch.tensor(0.9))

    def step(cis: Map, modulus: Map) -> Results:
        field = F.pad(cis(modulator), (n // 2,) * 4)
        field = torch.fft.ifft2(transfer * torch.fft.fft2(field))
        amplitude = modulus(field[n // 2 : -n // 2, n // 2 : -n // 2])
        return train(F.mse_loss(gain * amplitude, target), parameters, amplitude)

    return Program(
        partial(step, partial(phasor, polar), torch.abs),
        partial(step, tp.cis, lambda z: tp.to_polar(z).abs()),
    )
