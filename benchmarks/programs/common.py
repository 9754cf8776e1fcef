"""Seeded inputs, and the form of a program."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]
Polar = Callable[[Tensor, Tensor], Tensor]
Results = tuple[Tensor, ...]


class Program(NamedTuple):
    written: Callable[[], Results]
    ported: Callable[[], Results]


class Random:
    def __init__(self, seed: int) -> None:
        # Unlike torch.get_default_device(), a new tensor also follows the default tensor type.
        self._generator = torch.Generator(torch.empty(0).device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype) * std

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator)

    def angles(self, *shape: int) -> Tensor:
        return self.uniform(-math.pi, math.pi, *shape)

    def integers(self, n: int, *shape: int) -> Tensor:
        return torch.randint(n, shape, generator=self._generator)

    def permutation(self, n: int) -> Tensor:
        return torch.randperm(n, generator=self._generator)

    def glorot(self, fan_in: int, fan_out: int) -> Tensor:
        bound = math.sqrt(6 / (fan_in + fan_out))
        return self.uniform(-bound, bound, fan_in, fan_out)


def trainable(*tensors: Tensor) -> list[Tensor]:
    return [tensor.requires_grad_() for tensor in tensors]


def train(loss: Tensor, parameters: Sequence[Tensor], output: Tensor) -> Results:
    return loss.detach(), output.detach(), *torch.autograd.grad(loss, parameters)


def as_it_is(z: Tensor) -> Tensor:
    return z


def phasor(polar: Polar, angle: Tensor) -> Tensor:
    return polar(torch.ones_like(angle), angle)
