"""The recurrences as their papers state them, with dense matrices, in plain complex128."""

import math

import torch


def modrelu(z, bias):
    return (z.abs() + bias).relu() * z.sgn()


def diagonal(angles):
    return torch.diag(torch.exp(1j * angles))


def arjovsky_matrix(angles, reflections, permutation):
    n = len(permutation)
    k, identity = torch.arange(n).double(), torch.eye(n, dtype=torch.complex128)
    fourier = torch.exp(-2j * math.pi * (k.outer(k) % n) / n) / n**0.5
    d1, d2, d3 = map(diagonal, angles)
    r1, r2 = (
        identity - 2 * v.outer(v.conj()) / v.vdot(v) for v in torch.view_as_complex(reflections)
    )
    return d3 @ r2 @ fourier.mH @ d2 @ identity[permutation] @ r1 @ fourier @ d1


def jing_matrix(theta, phi, omega, capacity):
    n, angles = len(omega), zip(theta, phi, strict=True)
    product = torch.eye(n, dtype=torch.complex128)
    for layer in range(capacity):
        matrix = torch.eye(n, dtype=torch.complex128)
        for i, (t, p) in zip(range(layer % 2, n - 1, 2), angles, strict=False):
            turn = torch.exp(1j * p)
            block = torch.stack((turn * t.cos(), -t.sin(), turn * t.sin(), t.cos()))
            matrix[i : i + 2, i : i + 2] = block.view(2, 2)
        product = matrix @ product
    assert next(angles, None) is None
    return diagonal(omega) @ product


def matrix_of(layer):
    if hasattr(layer, "theta"):
        angles = (layer.theta.double(), layer.phi.double(), layer.omega.double())
        return jing_matrix(*angles, layer.capacity)
    return arjovsky_matrix(layer.angles.double(), layer.reflections.double(), layer.permutation)


def scan(a, b, h):
    """Along the first dimension."""
    return torch.stack([h := a_t * h + b_t for a_t, b_t in zip(a, b, strict=True)])


def run(layer, x, hx=None):
    """`layer(x, hx)` for an input of (time, batch, features), differentiable in the parameters."""
    x = x.to(torch.complex128)
    drives = x @ torch.view_as_complex(layer.input_weight.double())
    h = torch.zeros_like(drives[0]) if hx is None else hx[0].to(torch.complex128)
    if hasattr(layer, "nu_log"):
        a = torch.exp(-layer.nu_log.double().exp() + 1j * layer.theta_log.double().exp())
        states = scan([a] * len(x), layer.gamma_log.double().exp() * drives, h)
        c = torch.view_as_complex(layer.output_weight.double())
        return (states @ c.T + layer.skip_weight.double() * x).real, states[-1:]
    w, bias = matrix_of(layer), layer.bias.double()
    states = torch.stack([h := modrelu(h @ w.T + drive, bias) for drive in drives])
    return states, states[-1:]
