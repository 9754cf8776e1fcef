"""The ops of ops.py in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from harness import Call
from jitted import jitted
from torch import Tensor

jax.config.update("jax_enable_x64", True)  # Or complex128 would be cut to complex64 in silence.


def peers(a: Tensor, b: Tensor, r: Tensor, t: Tensor) -> dict[str, Call]:
    """By the name of the op. `a` and `b` are complex, `r` is a modulus and `t` an angle."""

    def on(function: Callable[..., Any], *tensors: Tensor) -> Call:
        return jitted(function, lambda: tensors)

    polar = on(lambda r, t: jax.lax.complex(r * jnp.cos(t), r * jnp.sin(t)), r, t)
    return {
        "polar": polar,
        "cart": polar,
        "to_polar": on(lambda z: (jnp.abs(z), jnp.angle(z)), a),
        "mul": on(jnp.multiply, a, b),
        "div": on(jnp.divide, a, b),
        "real pow": on(lambda z: z**0.3, a),
        "complex pow": on(jnp.power, a, b),
        "sqrt": on(jnp.sqrt, a),
        "rsqrt": on(jax.lax.rsqrt, a),
        "reciprocal": on(jnp.reciprocal, a),
        "abs": on(jnp.abs, a),
        "angle": on(jnp.angle, a),
        "sgn": on(jnp.sign, a),
        "exp": on(jnp.exp, a),
        "log": on(jnp.log, a),
    }
