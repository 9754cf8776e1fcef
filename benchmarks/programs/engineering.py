"""Antennas, optical fibre and power grids."""

from functools import partial
from math import pi

import torch
import torch.nn.functional as F

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, phasor, train, trainable


def antenna_array(polar: Polar, small: bool) -> Program:
    """Fits a planar array's element positions, taper and phases, for low sidelobes in each beam."""
    side, grid, beams = (3, 7, 2) if small else (12, 61, 8)
    random = Random(15)
    directions = torch.cartesian_prod(*2 * [torch.linspace(-1, 1, grid)])
    directions = directions[directions.norm(dim=1) <= 1]
    aims = random.uniform(-0.5, 0.5, beams, 2)
    is_sidelobe = torch.cdist(directions, aims) > 2.5 / side
    lattice = torch.cartesian_prod(*2 * [0.5 * torch.arange(side)])  # In wavelengths.
    parameters = positions, taper, shifts = trainable(
        lattice + random.normal(side**2, 2, std=0.02),
        random.uniform(0.5, 1, side**2, 1),
        -2 * pi * lattice @ aims.T,
    )

    def step(cis: Map, convert: Map) -> Results:
        weights = polar(taper.expand_as(shifts), shifts)
        pattern = convert(cis(2 * pi * directions @ positions.T) @ weights).abs()
        peak = (cis(2 * pi * positions @ aims.T) * weights).sum(0).abs()
        decibels = 20 * torch.log10(pattern / peak + 1e-3)
        loss = F.relu(decibels + 25)[is_sidelobe].square().mean() - peak.log().mean()
        return train(loss, parameters, pattern)

    return Program(
        partial(step, partial(phasor, polar), as_it_is), partial(step, tp.cis, tp.to_polar)
    )


def fibre_link(polar: Polar, small: bool) -> Program:
    """Learned digital backpropagation: split steps undo a fibre's dispersion and Kerr effect."""
    batch, symbols, spans = (2, 16, 2) if small else (8, 1024, 10)
    random = Random(16)
    sent = torch.complex(*(2.0 * random.integers(4, 2, batch, 2, symbols) - 3)) / 10**0.5  # 16-QAM
    omega = 2 * pi * torch.fft.fftfreq(2 * symbols)
    received = torch.fft.fft(sent.repeat_interleave(2, -1)) * torch.exp(-0.5j * spans * omega**2)
    received = torch.fft.ifft(received)
    received += random.normal(*received.shape, std=0.05, dtype=torch.complex64)
    parameters = dispersion, kerr = trainable(
        random.uniform(0.45, 0.55, spans), random.uniform(0.01, 0.03, spans)
    )

    def step(cis: Map, convert: Map) -> Results:
        field = received
        for beta, gamma in zip(dispersion, kerr, strict=True):
            field = torch.fft.ifft(torch.fft.fft(field) * cis(beta * omega**2))
            power = (convert(field).abs() ** 2).sum(1, keepdim=True)  # Of both polarisations.
            field = field * cis(-gamma * power)
        guess = field[..., ::2]
        guess = guess * cis(-(guess * sent.conj()).sum(-1, keepdim=True).angle())
        return train((convert(guess - sent).abs() ** 2).mean(), parameters, guess)

    return Program(
        partial(step, partial(phasor, polar), as_it_is), partial(step, tp.cis, tp.to_polar)
    )


def power_flow(polar: Polar, small: bool) -> Program:
    """A network predicts a grid's voltages from its loads, and learns from the AC equations."""
    batch, buses, lines, hidden = (3, 5, 7, 8) if small else (256, 118, 186, 128)
    random = Random(17)
    start = torch.arange(lines) % buses
    end = (start + 1 + random.integers(buses - 1, lines)) % buses
    series = 1 / torch.complex(random.uniform(0.01, 0.05, lines), random.uniform(0.05, 0.2, lines))
    own = series + 0.5j * random.uniform(0, 0.05, lines)
    tap = polar(random.uniform(0.95, 1.05, lines), random.normal(lines, std=0.02))
    y_ff, y_ft, y_tf, y_tt = own / tap.abs() ** 2, -series / tap.conj(), -series / tap, own
    admittance = torch.zeros(buses, buses, dtype=torch.complex64).index_put(
        (torch.cat((start, start, end, end)), torch.cat((start, end, start, end))),
        torch.cat((y_ff, y_ft, y_tf, y_tt)),
        accumulate=True,
    )
    loads = random.normal(batch, 2 * buses, std=0.3)
    parameters = w_in, w_out = trainable(
        random.glorot(2 * buses, hidden), random.glorot(hidden, 2 * buses)
    )

    def step(prepare: Map, convert: Map) -> Results:
        size, angle = (F.relu(loads @ w_in) @ w_out).tanh().chunk(2, -1)
        voltage = prepare(polar(1 + 0.06 * size, 0.5 * angle))
        injected = voltage * (voltage @ admittance.T).conj()
        mismatch = torch.cat((injected.real, injected.imag), -1) + loads
        v_f, v_t = voltage[:, start], voltage[:, end]
        flows = v_f * (y_ff * v_f + y_ft * v_t).conj(), v_t * (y_tf * v_f + y_tt * v_t).conj()
        overload = sum(F.relu(convert(flow).abs() - 1).mean() for flow in flows)
        return train(mismatch.square().mean() + overload, parameters, mismatch)

    return Program(partial(step, as_it_is, as_it_is), partial(step, tp.cart, tp.to_polar))
