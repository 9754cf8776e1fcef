"""Jitted JAX as a peer, on as many threads as torch has."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import torch


def jitted(
    function: Callable[..., Any], tensors: Callable[[], tuple[Any, ...]]
) -> Callable[[], Any]:
    """Calls `function` on JAX's copies of `tensors()`, which are made at the first call."""
    compiled = jax.jit(function)

    @cache
    def arguments() -> Any:
        # XLA reads these when it makes its first array.
        os.environ["PJRT_NPROC"] = str(torch.get_num_threads())
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        return jax.tree.map(lambda x: jnp.array(x.numpy(force=True)), tensors())

    return lambda: jax.block_until_ready(compiled(*arguments()))
