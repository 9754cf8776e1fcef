"""Mean errors, which add up over a long product. See Note [Bias] in csrc/math/phase.h."""

import numpy as np
import pytest
import torch
from common import eps

import torch_polar as tp
from torch_polar import cart, to_polar

LIMIT = 0.004  # In eps. Sampling moves each mean by about 0.001 at most, as a standard deviation.
N = 1 << 21

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs a long double")


def wide(x):
    """In NumPy, with at least 11 more bits."""
    x = x.cpu().numpy()
    return x.astype(np.result_type(x, np.longdouble if x.real.itemsize == 8 else np.float64))


class Circle:
    """Angles, half of them uniform and half normal, and moduli from 1/2 to 2."""

    def __init__(self, dtype, device, n=N):
        random = np.random.default_rng(0)
        angle = np.r_[random.uniform(-np.pi, np.pi, n // 2), random.normal(size=n // 2)]
        angle *= 1 + 1e-9 * random.normal(size=n)  # Or the uniform ones are round multiples of pi.
        self.angle, self.radius = (
            torch.tensor(x, dtype=dtype.to_real(), device=device)
            for x in (angle, 2 ** random.uniform(-1, 1, n))
        )
        self.unit = np.exp(1j * wide(self.angle))
        self.pi = 4 * np.arctan(self.unit.real.dtype.type(1))
        octant, is_uniform = np.floor(angle * 4 / np.pi) % 8, np.arange(n) < n // 2
        # Errors of angle cancel between mirror images, so each kind of image is also taken alone.
        self.subsets = {
            "uniform": is_uniform,
            "normal": ~is_uniform,
            "even octants": octant % 2 == 0,
            "odd octants": octant % 2 == 1,
            **{f"quadrant {k + 1}": octant // 2 == k for k in range(4)},
        }
        self.biased = {}

    def held(self, z):
        """The value of the planes of z, whose angles must be this circle's to within rounding."""
        offset = wide(z._phase) * self.pi - wide(self.angle)
        offset -= 2 * self.pi * np.round(offset.astype(float) / (2 * np.pi))
        return wide(z._magnitude) * self.unit * (1 + 1j * offset)

    def record(self, name, error):
        """The real part of `error` is that of the modulus, and the imaginary that of the angle."""
        error = error.astype(complex) / eps(self.angle.dtype)
        assert np.abs(error).max() < 4, name
        for part, subset in self.subsets.items():
            mean = error @ subset / subset.sum()
            if not max(abs(mean.real), abs(mean.imag)) < LIMIT:
                self.biased[name, part] = mean

    def compare(self, name, actual, expected):
        actual = self.held(actual) if isinstance(actual, tp.PolarTensor) else wide(actual)
        self.record(name, (actual - expected).astype(complex) / expected.astype(complex))


def test_conversions(dtype, device):
    circle = Circle(dtype, device)
    radius, angle, unit = circle.radius, circle.angle, circle.unit
    z, plain = tp.polar(radius, angle), torch.polar(radius, angle)
    phasors = torch.polar(torch.ones_like(angle), angle)
    circle.compare("polar", z, wide(radius) * unit)
    circle.compare("cart", cart(z), circle.held(z))
    circle.compare("to_polar", to_polar(plain), wide(plain))
    circle.compare("to_polar of phasors", to_polar(phasors), wide(phasors))
    circle.record("angle", 1j * (wide(z.angle()) - wide(z._phase) * circle.pi))
    written = tp.polar(2 * radius, angle).sub_(plain)  # Worked out in cartesian form, and stored.
    circle.compare("written back", written, wide(2 * cart(z) - plain))
    assert circle.biased == {}


@pytest.mark.skipif(not tp.primitives.native, reason="the twins call torch's exp and pow")
def test_moduli_of_powers(dtype):
    """Of bases above 1 only, since errors of opposite sign in those below would hide a bias."""
    x = 2 * torch.rand(N // 8, dtype=torch.float64) ** 1.1
    # Not x.exp(): its logarithm would round back to x, and bring the bias of torch's own exp.
    x, radius = x.to(dtype.to_real()), (1 + x + x * x).to(dtype.to_real())
    z, logarithm = tp.polar(radius, x), np.log(wide(radius))
    for actual, exponent in [
        (tp.exp(torch.complex(x, x)), wide(x)),
        (z**0.75, 0.75 * logarithm),
        (z**-0.375, -0.375 * logarithm),
        (z ** (x / 4), wide(x / 4) * logarithm),
    ]:
        assert abs((wide(actual.abs()) / np.exp(exponent) - 1).mean()) < LIMIT * eps(dtype)


def test_exported_conversions(device):
    class Conversions(torch.nn.Module):
        def forward(self, angle, plain):
            z = to_polar(plain)
            return cart(tp.cis(angle)), cart(z), z.angle()

    circle = Circle(torch.complex64, device)
    inputs = circle.angle, torch.polar(circle.radius, circle.angle)
    program = torch.export.export(Conversions(), inputs).run_decompositions()
    phasors, round_trip, angle = program.module()(*inputs)
    circle.compare("cart of cis", phasors, circle.unit)
    circle.compare("round trip", round_trip, wide(inputs[1]))
    circle.record("angle", 1j * (wide(angle) - np.angle(wide(inputs[1]))))
    assert circle.biased == {}


def test_plain_phasors_get_a_modulus_of_one_but_the_axes_are_exact(dtype, device):
    angle = torch.randn(100_000, dtype=dtype.to_real(), device=device)
    angle = angle[(2 * angle).sin().abs() > 1e-5]
    assert (to_polar(torch.polar(torch.ones_like(angle), angle)).abs() == 1).all()
    near_one = 1 + eps(dtype) * torch.tensor([-1, -0.5, 1], dtype=dtype, device=device)
    for axis in (1, 1j, -1, -1j):
        assert torch.equal(to_polar(axis * near_one).abs(), near_one.real)


def test_a_scan_of_a_million_phasors(device):
    means, spreads = torch.tensor([[0, 0.8, 0.1], [1, 0.5, 0.03]], device=device)
    angle = means + spreads * torch.randn(10**6, 3, device=device)
    impulse = torch.zeros_like(angle)
    impulse[0], angle[0] = 1, 0
    exact = torch.exp(1j * angle.double().cumsum(0))

    def error(factors):
        if tp.primitives.native:
            states = cart(tp.linear_scan(factors, impulse, 0))
        else:  # The same product. The twin of the scan would take ten seconds.
            states = cart(factors).cumprod(0)
        return (states - exact).abs().amax(0).mean()

    # Both are random walks, of about 6e-5. A mean error of 0.004 eps would give 5e-4.
    assert error(tp.cis(angle)) < 3 * error(torch.polar(torch.ones_like(angle), angle))
