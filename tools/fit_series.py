"""Fits the polynomials, and writes them out for the kernels and the twins. Needs the lint extra.

Rounding the coefficients of a good fit leaves an error of one sign, which adds up over a long
product. So they are rounded one at a time, lowest first, and the rest are fitted again to make up
for it. Each fit is by least squares, with the mean error of the function held at zero.
"""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 100
SAMPLES = 200
ROOT = Path(__file__).resolve().parents[1]


class Series(NamedTuple):
    """A function of x in [0, limit], written as a known part plus weight(x) S(x^2)."""

    name: str
    meaning: str
    exact: Callable[[mp.mpf], mp.mpf]  # S, as a function of x.
    weight: Callable[[mp.mpf], mp.mpf]
    limit: float
    float_terms: int
    double_terms: int
    longest_chain: int = 7  # More terms than this are summed in two chains.
    in_twins: bool = True  # Twins call torch's exp and log, and need no series for those.


SERIES = [
    Series(
        "sine",
        "sin(pi r) = 3 r + r S(u), u = r^2",
        lambda r: mp.sinpi(r) / r - 3,
        lambda r: r,
        1 / 4,
        4,
        7,
    ),
    Series(
        "cosine",
        "cos(pi r) = 1 + u S(u), u = r^2",
        lambda r: (mp.cospi(r) - 1) / r**2,
        lambda r: r**2,
        1 / 4,
        4,
        7,
    ),
    Series(
        "arctangent",
        "atan(t) / pi = t (1/4 + (1 - u) S(u)), u = t^2",
        lambda t: (mp.atan(t) / t / mp.pi - 0.25) / (1 - t**2),
        lambda t: t * (1 - t**2),
        1,
        9,
        20,
    ),
    Series(
        "sinh",
        "sinh(r) = r + r u S(u), u = r^2",
        lambda r: (mp.sinh(r) - r) / r**3,
        lambda r: r**3,
        0.35,  # Just over log(2) / 2.
        3,
        5,
        in_twins=False,
    ),
    Series(
        "cosh",
        "cosh(r) = 1 + u S(u), u = r^2",
        lambda r: (mp.cosh(r) - 1) / r**2,
        lambda r: r**2,
        0.35,
        3,
        5,
        in_twins=False,
    ),
    Series(
        "logarithm",
        "log((1 + s) / (1 - s)) = 2 s + s u S(u), u = s^2",
        lambda s: 2 * (mp.atanh(s) - s) / s**3,
        lambda s: s**3,
        0.172,  # Where the argument of log is just over sqrt(2).
        3,
        7,
        longest_chain=4,  # In a power, exp waits for it, with nothing else to do.
        in_twins=False,
    ),
]

CPP_HEADER = """\
// Written by tools/fit_series.py. Errors are those of the whole function, with these coefficients
// and exact arithmetic, in eps: the spacing of V at 1.
#pragma once

#include "math/lanes.h"

namespace torch_polar::math {
"""
PYTHON_HEADER = '''\
"""The coefficients of csrc/math/series.h, lowest first. Written by tools/fit_series.py."""

import torch
'''


def fit(series: Series, terms: int, bits: int) -> tuple[list[str], float]:
    """Returns coefficients of `bits` bits each, lowest first, and the largest error in eps."""

    def rounded(x: mp.mpf) -> mp.mpf:
        return mp.fadd(x, 0, prec=bits)

    def with_mean(samples: list[mp.mpf]) -> list[mp.mpf]:
        """Appends their sum, weighted so heavily that least squares all but fits it exactly."""
        return [*samples, 100 * mp.fsum(samples)]

    xs = [series.limit * (mp.mpf(i) + 0.5) / SAMPLES for i in range(SAMPLES)]
    powers = [with_mean([series.weight(x) * x ** (2 * k) for x in xs]) for k in range(terms)]
    residual = mp.matrix(with_mean([series.weight(x) * series.exact(x) for x in xs]))
    gram = mp.matrix([[mp.fdot(a, b) for a in powers] for b in powers])
    coefficients = []
    for k in range(terms):
        if k == 0:  # The limit at 0, so that small arguments are right relative to their size.
            best = series.exact(mp.mpf(10) ** -25)
        else:
            best = mp.lu_solve(gram[k:, k:], [mp.fdot(power, residual) for power in powers[k:]])[0]
        coefficients.append(rounded(best))
        residual -= coefficients[k] * mp.matrix(powers[k])
    error = float(mp.norm(residual[:SAMPLES], mp.inf)) * 2 ** (bits - 1)
    return [f"{float(c):.{9 if bits == 24 else 17}g}" for c in coefficients], error


def in_cpp(coefficients: list[str], longest_chain: int) -> str:
    if len(coefficients) <= longest_chain:
        return f"horner(u, {', '.join(coefficients)})"
    # Two chains of half the length, which the processor runs side by side.
    even, odd = (", ".join(coefficients[start::2]) for start in (0, 1))
    return f"mad(u, horner(u * u, {odd}), horner(u * u, {even}))"


def main() -> None:
    cpp, python = CPP_HEADER, PYTHON_HEADER
    for series in SERIES:
        floats, float_error = fit(series, series.float_terms, 24)
        doubles, double_error = fit(series, series.double_terms, 53)
        cpp += f"""
            // {series.meaning} in [0, {series.limit**2:.3g}].
            template <class V>
            POLAR_INLINE V {series.name}_series(V u) {{
              if constexpr (kIsDouble<V>) {{
                // Within {double_error:.2g} eps.
                return {in_cpp(doubles, series.longest_chain)};
              }} else {{
                // Within {float_error:.2g} eps.
                return {in_cpp(floats, series.longest_chain)};
              }}
            }}
        """
        by_dtype = (
            f"{{torch.float32: ({', '.join(floats)}), torch.float64: ({', '.join(doubles)})}}"
        )
        if series.in_twins:
            python += f"\n{series.name.upper()} = {by_dtype}"
    cpp_file, python_file = ROOT / "csrc/math/series.h", ROOT / "torch_polar/primitives/series.py"
    cpp_file.write_text(cpp + "\n}  // namespace torch_polar::math\n")
    python_file.write_text(python)
    subprocess.run(["clang-format", "-i", cpp_file], check=True)
    subprocess.run(["ruff", "format", python_file], check=True)


if __name__ == "__main__":
    main()
