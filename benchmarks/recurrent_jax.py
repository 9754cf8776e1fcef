"""The same recurrences in JAX, as jitted `lax.scan` loops, for recurrent.py to time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness import Call
from jax import Array
from jitted import jitted
from torch import Tensor

Arrays = dict[str, Array]
Map = Callable[[Array], Array]


def training_step(
    function: Callable[[Arrays], Array],
    leaves: dict[str, Tensor],
    constants: dict[str, Tensor],
    grad: Callable[[], Tensor],
) -> Call:
    """Finds the output and the gradients of `leaves`, which are the conjugates of torch's."""

    def run(variables: Arrays, constants: Arrays, cotangent: Array) -> tuple[Array, Arrays]:
        output, pull = jax.vjp(lambda variables: function(variables | constants), variables)
        return output, pull(cotangent)[0]

    step = jitted(run, lambda: (dict(leaves), constants, grad().conj()))

    def call() -> list[Array]:
        _, gradients = step()
        return [gradients[name] for name in leaves]

    return call


def _phasor(angle: Array) -> Array:
    return jax.lax.complex(jnp.cos(angle), jnp.sin(angle))


def _as_complex(parts: Array) -> Array:
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def _arjovsky(p: Arrays) -> Map:
    d1, d2, d3 = _phasor(p["angles"])
    vectors = _as_complex(p["reflections"])
    v1, v2 = vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)

    def reflect(h: Array, v: Array) -> Array:
        return h - (h * (2 * v.conj())).sum(-1, keepdims=True) * v

    def apply(h: Array) -> Array:
        h = reflect(jnp.fft.fft(d1 * h, norm="ortho"), v1)
        h = h.at[:, p["permutation"]].get(unique_indices=True, mode="promise_in_bounds")
        return d3 * reflect(jnp.fft.ifft(d2 * h, norm="ortho"), v2)

    return apply


def _jing(p: Arrays) -> Map:
    """For a capacity of 2 and an even number of units."""
    pairs, diagonal = len(p["omega"]) // 2, _phasor(p["omega"])
    turn, cos, sin = _phasor(p["phi"]), jnp.cos(p["theta"]), jnp.sin(p["theta"])

    def rotate(h: Array, layer: slice) -> Array:
        a, b = turn[layer] * h[:, ::2], h[:, 1::2]
        mixed = a * cos[layer] - b * sin[layer], a * sin[layer] + b * cos[layer]
        return jnp.stack(mixed, -1).reshape(h.shape)

    def apply(h: Array) -> Array:
        h = rotate(h, slice(pairs))
        inner = rotate(h[:, 1:-1], slice(pairs, None))
        return diagonal * jnp.concatenate((h[:, :1], inner, h[:, -1:]), -1)

    return apply


def layer(p: Arrays, multiplied_out: bool) -> Array:
    """The output of a `UnitaryRNN` or an `EUNN`, from its state_dict and the input `x`."""
    apply, units = (_jing if "omega" in p else _arjovsky)(p), len(p["bias"])
    transposed = apply(jnp.eye(units, dtype=jnp.complex64)) if multiplied_out else None

    def step(h: Array, drive: Array) -> tuple[Array, Array]:
        z = (apply(h) if transposed is None else h @ transposed) + drive
        modulus = jnp.sqrt(z.real**2 + z.imag**2)
        h = z * (jax.nn.relu(modulus + p["bias"]) / (modulus + 1e-10))
        return h, h

    drives = _as_complex(jnp.tensordot(p["x"], p["input_weight"], 1))
    return jax.lax.scan(step, jnp.zeros_like(drives[0]), drives)[1]


def scan(p: Arrays, dim: int) -> Array:
    """`linear_scan`, with an `a` that is constant in time."""
    factor, terms = p["a"].squeeze(dim), jnp.moveaxis(p["b"], dim, 0)

    def step(h: Array, term: Array) -> tuple[Array, Array]:
        h = factor * h + term
        return h, h

    return jnp.moveaxis(jax.lax.scan(step, jnp.zeros_like(terms[0]), terms)[1], 0, dim)
