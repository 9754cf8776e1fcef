"""Images and structures, recovered from their Fourier transforms."""

from functools import partial
from math import pi

import torch

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, train, trainable


def mri_mapping(polar: Polar, small: bool) -> Program:
    """Fits maps of density, decay and field offset to undersampled multi-echo, multi-coil MRI."""
    n, echoes, coils = (8, 2, 2) if small else (160, 4, 8)
    random = Random(18)
    times = 0.004 * torch.arange(1, echoes + 1).view(-1, 1, 1)  # In seconds.
    pixels = torch.cartesian_prod(*2 * [torch.linspace(-1, 1, n)])
    distance = torch.cdist(random.uniform(-1.5, 1.5, coils, 2), pixels).view(coils, n, n)
    sensitivities = polar(1 / (1 + distance**2), distance + random.angles(coils, 1, 1))
    mask = (random.uniform(0, 1, echoes, 1, n, 1) < 0.4).float()
    measured = mask * random.normal(echoes, coils, n, n, std=0.3, dtype=torch.complex64)
    parameters = density, decay, offset, start = trainable(
        random.uniform(0.1, 1, n, n),
        random.uniform(10, 50, n, n),
        random.normal(n, n, std=30),
        random.angles(n, n),
    )

    def step(convert: Map) -> Results:
        images = polar(density * torch.exp(-decay * times), start + 2 * pi * offset * times)
        kspace = torch.fft.fft2(sensitivities * images[:, None], norm="ortho")
        residual = mask * torch.fft.fftshift(kspace, (-2, -1)) - measured
        variation = sum(convert(images.diff(dim=dim)).abs().mean() for dim in (-2, -1))
        loss = convert(residual).abs().square().mean() + 0.01 * variation
        return train(loss, parameters, residual)

    return Program(partial(step, as_it_is), partial(step, tp.to_polar))


def crystal_refinement(polar: Polar, small: bool) -> Program:
    """Refines atoms against X-ray amplitudes, by direct summation in the space group P2_1."""
    atoms, limit = (5, 2) if small else (150, 10)
    random, cell = Random(19), torch.tensor([14.0, 17.0, 21.0])
    indices = torch.arange(-limit, limit + 1.0)
    hkl = torch.cartesian_prod(indices, indices[limit:], indices[limit + 1 :])
    s2 = (hkl / cell).square().sum(1, keepdim=True) / 4  # (sin(theta) / wavelength)^2
    form_factors = (6 + random.integers(3, atoms)) * torch.exp(-10 * s2)
    symmetries = [
        (torch.eye(3), torch.zeros(3)),
        (torch.diag(torch.tensor([-1.0, 1, -1])), torch.tensor([0, 0.5, 0])),
    ]
    solvent = polar(random.uniform(0, 20, len(hkl)), random.angles(len(hkl)))
    observed = random.uniform(0, 7 * atoms**0.5, len(hkl))
    parameters = sites, b_factors, occupancy, k_solvent = trainable(
        random.uniform(0, 1, atoms, 3),
        random.uniform(2, 20, atoms),
        random.uniform(0.8, 1, atoms),
        torch.tensor(0.35),
    )

    def step(convert: Map) -> Results:
        scattering = occupancy * form_factors * torch.exp(-b_factors * s2)
        factors = k_solvent * torch.exp(-46 * s2[:, 0]) * solvent
        for rotation, shift in symmetries:
            angles = 2 * pi * hkl @ (sites @ rotation.T + shift).T
            factors = factors + polar(scattering, angles).sum(1)
        amplitudes = convert(factors).abs()
        scale = (amplitudes @ observed) / (amplitudes @ amplitudes)
        return train((scale * amplitudes - observed).square().mean(), parameters, amplitudes)

    return Program(partial(step, as_it_is), partial(step, tp.to_polar))
