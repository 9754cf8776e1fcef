"""Simulated quantum circuits."""

from functools import partial
from math import pi

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_polar as tp
from programs.common import Map, Polar, Program, Random, Results, as_it_is, phasor, train, trainable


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


def gate_circuit(polar: Polar, small: bool) -> Program:
    """A variational circuit, gate by gate: many 2x2 matrices, each made and applied once."""
    qubits, depth, batch = (3, 2, 2) if small else (6, 20, 8)
    random = Random(13)
    inputs, targets = (
        F.normalize(random.normal(batch, 2**qubits, dtype=torch.complex64)) for _ in range(2)
    )
    bits = torch.arange(2**qubits)[:, None] >> torch.arange(qubits) & 1
    entangler = 1 - 2.0 * ((bits * bits.roll(1, 1)).sum(1) % 2)  # A ring of CZ gates.
    parameters = theta, phi, lam = trainable(
        *(random.uniform(0, pi, depth, qubits) for _ in range(3))
    )

    def step(convert: Map) -> Results:
        c, s = (theta / 2).cos(), (theta / 2).sin()
        sizes = torch.stack((c, s, s, c), -1).view(-1, qubits, 2, 2)
        angles = torch.stack((0 * phi, lam + pi, phi, phi + lam), -1).view(-1, qubits, 2, 2)
        state = inputs
        for layer in zip(sizes, angles, strict=True):
            for size, angle in zip(*layer, strict=True):
                gate = convert(polar(size, angle))
                state = (state.view(batch, -1, 2) @ gate).mT.reshape(batch, -1)
            state = state * entangler
        fidelity = (state * targets.conj()).sum(1).abs() ** 2
        return train(1 - fidelity.mean(), parameters, state)

    return Program(partial(step, as_it_is), partial(step, tp.cart))
