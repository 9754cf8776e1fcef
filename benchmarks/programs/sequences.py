"""Recurrent and state-space models."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, phasor, train, trainable


def _modrelu(z: Tensor, bias: Tensor) -> Tensor:
    r = z.abs()
    return z * (F.relu(r + bias) / (r + 1e-5))


def _copy_task(random: Random, batch: int, lag: int) -> tuple[Tensor, Tensor]:
    """Ten symbols from 0-7, blanks (8), a go marker (9); repeat the symbols at the end."""
    x = torch.full((lag + 20, batch), 8)
    y = x.clone()
    x[:10] = y[-10:] = random.integers(8, 10, batch)
    x[lag + 9] = 9
    return x, y


def _recall_loss(states: Tensor, readout: Tensor, y: Tensor) -> Tensor:
    logits = torch.cat((states.real, states.imag), -1) @ readout
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def _as_input_weight(embedding: Tensor) -> Tensor:
    return torch.stack(embedding.chunk(2, -1), -1)


def urnn_copy(polar: Polar, small: bool) -> Program:
    """Arjovsky 2016, W = D3 R2 iFFT D2 P R1 FFT D1, on the copy task."""
    batch, n, lag = (3, 16, 5) if small else (20, 128, 100)
    random = Random(1)
    x, y = _copy_task(random, batch, lag)
    order, edge = random.permutation(n), math.sqrt(1.5 / n)
    parameters = theta, mirrors, embedding, readout, bias, h0 = trainable(
        random.angles(3, n),
        torch.view_as_complex(random.uniform(-1, 1, 2, n, 2)).clone(),
        random.glorot(10, 2 * n),
        random.glorot(2 * n, 9),
        random.uniform(-0.01, 0.01, n),
        torch.view_as_complex(random.uniform(-edge, edge, n, 2)).clone(),
    )
    layer = tp.nn.UnitaryRNN(10, n)

    def reflect(h: Tensor, v: Tensor) -> Tensor:
        return h - 2 * (h @ v.conj()).unsqueeze(-1) * v

    def written() -> Results:
        d1, d2, d3 = phasor(polar, theta)
        v1, v2 = mirrors / torch.linalg.vector_norm(mirrors, dim=-1, keepdim=True)
        h, states = h0.expand(batch, n), []
        for drive in torch.complex(*F.embedding(x, embedding).chunk(2, -1)):
            h = reflect(torch.fft.fft(h * d1, norm="ortho"), v1)
            h = reflect(torch.fft.ifft(h[:, order] * d2, norm="ortho"), v2)
            h = _modrelu(h * d3 + drive, bias)
            states.append(h)
        return train(_recall_loss(torch.stack(states), readout, y), parameters, h)

    def ported() -> Results:
        state = {
            "angles": theta,
            "reflections": torch.view_as_real(mirrors),
            "permutation": order,
            "input_weight": _as_input_weight(embedding),
            "bias": bias,
        }
        states, h = functional_call(layer, state, (F.one_hot(x).float(), h0.expand(1, batch, n)))
        return train(_recall_loss(states, readout, y), parameters, h[0])

    return Program(written, ported)


def eunn_copy(polar: Polar, small: bool) -> Program:
    """Jing 2017, tunable EUNN of capacity 2: two layers of 2x2 rotations, then a diagonal."""
    batch, n, lag = (3, 16, 5) if small else (32, 256, 100)
    random = Random(2)
    x, y = _copy_task(random, batch, lag)
    swap = torch.arange(n) ^ 1
    partners = swap, (swap.roll(1) + 1) % n
    parameters = theta, phi, omega, embedding, readout, bias = trainable(
        random.angles(n - 1),
        random.angles(n - 1),
        random.angles(n),
        random.glorot(10, 2 * n),
        random.glorot(2 * n, 9),
        random.uniform(-0.01, 0.01, n),
    )
    layer = tp.nn.EUNN(10, n)

    def by_layer(angles: Tensor) -> Tensor:
        """The second layer leaves the first and the last unit alone."""
        return F.pad(angles, (0, 1)).view(2, -1)

    def written() -> Results:
        e, c, s = phasor(polar, by_layer(phi)), by_layer(theta).cos(), by_layer(theta).sin()
        keep = torch.stack((e * c, c.to(torch.cfloat)), -1).flatten(1)
        cross = torch.stack((-e * s, s.to(torch.cfloat)), -1).flatten(1)
        layers = [(keep[k].roll(k), cross[k].roll(k), partners[k]) for k in range(2)]
        d = phasor(polar, omega)
        h, states = torch.zeros(batch, n, dtype=torch.complex64), []
        for drive in torch.complex(*F.embedding(x, embedding).chunk(2, -1)):
            for a, b, partner in layers:
                h = h * a + h[:, partner] * b
            h = _modrelu(h * d + drive, bias)
            states.append(h)
        return train(_recall_loss(torch.stack(states), readout, y), parameters, h)

    def ported() -> Results:
        # The layer's phases come before its rotations, so these move on to the next factor.
        first, second = by_layer(phi)
        turns = torch.stack((first, F.pad(first[1:], (0, 1)) + second), -1).flatten()
        state = {"theta": theta, "phi": F.pad(-first[1:], (n // 2, 0)), "bias": bias}
        state["omega"] = omega + turns
        state["input_weight"] = _as_input_weight(embedding)
        states, h = functional_call(layer, state, F.one_hot(x).float())
        return train(_recall_loss(states, readout, y), parameters, h[0])

    return Program(written, ported)


def lru_scan(polar: Polar, small: bool) -> Program:
    """Orvieto 2023: a diagonal linear recurrence, evaluated by a doubling scan."""
    batch, length, width, n = (2, 16, 4, 8) if small else (4, 1024, 128, 128)
    random = Random(3)
    u, target = random.normal(length, batch, width), random.normal(length, batch, width)
    parameters = log_decay, log_frequency, w_in, w_out, skip = trainable(
        (-random.uniform(0.9, 0.999, n).log()).log(),
        random.uniform(0.01, 2 * math.pi, n).log(),
        random.normal(width, n, std=width**-0.5, dtype=torch.complex64),
        random.normal(n, width, std=n**-0.5, dtype=torch.complex64),
        random.normal(width),
    )
    layer = tp.nn.LRU(width, n)

    def written() -> Results:
        poles = polar(torch.exp(-log_decay.exp()), log_frequency.exp())
        h = (u.to(torch.cfloat) @ w_in) * torch.sqrt(1 - poles.abs() ** 2)
        for level in range((length - 1).bit_length()):
            gap = 2**level
            h = torch.cat((h[:gap], h[gap:] + poles**gap * h[:-gap]))
        out = (h @ w_out).real + skip * u
        return train(F.mse_loss(out, target), parameters, out)

    def ported() -> Results:
        state = {
            "nu_log": log_decay,
            "theta_log": log_frequency,
            "gamma_log": 0.5 * torch.log1p(-torch.exp(-2 * log_decay.exp())),
            "input_weight": torch.view_as_real(w_in),
            "output_weight": torch.view_as_real(w_out.T),
            "skip_weight": skip,
        }
        out, _ = functional_call(layer, state, u)
        return train(F.mse_loss(out, target), parameters, out)

    return Program(written, ported)


def s4d_layer(polar: Polar, small: bool) -> Program:
    """S4D: a Vandermonde kernel, then convolution by FFT."""
    batch, width, modes, length = (2, 4, 4, 32) if small else (8, 64, 32, 1024)
    random = Random(4)
    u, target = random.normal(batch, width, length), random.normal(batch, width, length)
    ticks = torch.arange(length, dtype=torch.float32)
    parameters = log_dt, log_damping, frequency, weight = trainable(
        random.uniform(math.log(1e-3), math.log(1e-1), width, 1),
        torch.full((width, modes), math.log(0.5)),
        math.pi * torch.arange(modes).repeat(width, 1),
        random.normal(width, modes, 2, std=0.7),
    )

    def step(before_einsum: Map) -> Results:
        pole = torch.complex(-log_damping.exp(), frequency)
        decay, turn = pole.real * log_dt.exp(), pole.imag * log_dt.exp()
        residue = torch.view_as_complex(weight) * (polar(decay.exp(), turn) - 1) / pole
        table = polar((decay[..., None] * ticks).exp(), turn[..., None] * ticks)
        kernel = 2 * torch.einsum("wm,wmt->wt", residue, before_einsum(table)).real
        spectrum = torch.fft.rfft(u, 2 * length) * torch.fft.rfft(kernel, 2 * length)
        out = torch.fft.irfft(spectrum, 2 * length)[..., :length]
        return train(F.mse_loss(out, target), parameters, out)

    return Program(partial(step, as_it_is), partial(step, tp.cart))
