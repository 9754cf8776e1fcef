"""Fits the polynomials that the kernels use.

python tools/fit_series.py | clang-format --assume-filename=series.h > csrc/math/series.h
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 60


class Series(NamedTuple):
    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    limit: float  # The fit holds for u in [0, limit].
    float_terms: int
    double_terms: int


SERIES = [
    Series(
        "sine_series",
        "sin(pi r) = r (pi + u S(u)), u = r^2",
        lambda u: (mp.sinpi(mp.sqrt(u)) / mp.sqrt(u) - mp.pi) / u,
        1 / 16,
        3,
        6,
    ),
    Series(
        "cosine_series",
        "cos(pi r) = 1 + u S(u), u = r^2",
        lambda u: (mp.cospi(mp.sqrt(u)) - 1) / u,
        1 / 16,
        4,
        7,
    ),
    Series(
        "arctangent_series",
        "atan(t) / pi = t (1/4 + (1 - u) S(u)), u = t^2",
        lambda u: (mp.atan(mp.sqrt(u)) / mp.sqrt(u) / mp.pi - 0.25) / (1 - u),
        1,
        9,
        20,
    ),
]

HEADER = """\
// Chebyshev fits, written by tools/fit_series.py. Errors are those of S before rounding.
#pragma once

#include "math/lanes.h"

namespace torch_polar::math {
"""


def fit(series: Series, terms: int, digits: int) -> str:
    highest_first, error = mp.chebyfit(series.function, [0, series.limit], terms, error=True)
    coefficients = ", ".join(f"{float(c):.{digits}g}" for c in reversed(highest_first))
    return f"// Within {float(error):.1e}.\nreturn horner(u, {coefficients});"


def main() -> None:
    # The error is sampled at the ends of the range, where the quotients above are 0/0.
    inside = mp.mpf(10) ** -25
    print(HEADER)
    for series in SERIES:
        series = series._replace(
            function=lambda u, f=series.function: f(min(max(u, inside), 1 - inside))  # type: ignore[misc]
        )
        print(f"// {series.meaning} in [0, {series.limit}].")
        print(f"template <class V>\nPOLAR_INLINE V {series.name}(V u) {{")
        print(f"if constexpr (kIsDouble<V>) {{\n{fit(series, series.double_terms, 17)}")
        print(f"}} else {{\n{fit(series, series.float_terms, 9)}\n}}\n}}\n")
    print("}  // namespace torch_polar::math")


if __name__ == "__main__":
    main()
