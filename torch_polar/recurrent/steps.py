"""The time loop in Python. It is the twin of the op `time_loop`, and runs users' own stages."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, where

from torch_polar.recurrent.long_product import long_product
from torch_polar.recurrent.stages import Map

Step = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (h, drive, gate) to the next h.


def as_real_product(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Takes `input @ view_as_complex(weight)` to the same product with a real input."""
    if not input.is_complex():
        return input, weight
    times_i = torch.stack((-weight[..., 1], weight[..., 0]), -1)
    parts = torch.view_as_real(input.resolve_conj()).flatten(-2)
    return parts, torch.stack((weight, times_i), 1).flatten(0, 1)


def project(input: Tensor, weight: Tensor) -> Tensor:
    """The drives `input @ view_as_complex(weight)` of a real input."""
    return torch.view_as_complex(long_product(input, weight.flatten(1)).unflatten(-1, (-1, 2)))


def gated(transition: Map, h: Tensor, gate: Tensor | None) -> Tensor:
    """gate * (W h), where a gate of 0 gives 0 even from NaN or inf, in backward too.

    Finite values pass untouched, since the gate's own gradient needs them.
    """
    if gate is None:
        return transition(h)
    closed = gate == 0
    moved = transition(where(closed.all(-1, keepdim=True) & ~h.isfinite(), 0, h))
    return gate * where(closed & ~moved.isfinite(), 0, moved)


def by_time(tensor: Tensor, batch_sizes: Tensor | None) -> Sequence[Tensor]:
    return tensor.unbind() if batch_sizes is None else tensor.split(batch_sizes.tolist())


def previous_states(
    each_state: Sequence[Tensor], initial: Tensor, times: range, reverse: bool
) -> Tensor:
    """The state that each row starts from at each of `times`, as the rows of one matrix."""
    pieces = []
    for time in times:
        rows, before = each_state[time].shape[0], time + 1 if reverse else time - 1
        known = each_state[before][:rows] if 0 <= before < len(each_state) else initial[:0]
        pieces += [known, initial[known.shape[0] : rows]]
    return torch.cat(pieces)


def stretch_length(length: int) -> int:
    """How many steps to sum gradients over, before adding that sum to the total.

    Adding terms one by one in float32 is off by 1% after a million steps. In two levels, no sum has
    many more terms than the root of the length.
    """
    return max(int(math.sqrt(length)), 128)  # On Python 3.15, Dynamo cannot trace math.isqrt.


def run_steps(
    new_step: Callable[[], Step],
    drives: Tensor,
    gate: Tensor | None,
    initial: Tensor,
    batch_sizes: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the states, laid out like `drives`, and the last state of each row.

    `new_step` is called again for each stretch of time (see `stretch_length`). It should make new
    tensors from the parameters, if only views, in which autograd sums that stretch's gradients.
    """
    each_drive = by_time(drives, batch_sizes)
    length = len(each_drive)
    each_gate: Sequence[Tensor | None] = [None] * length
    if gate is not None:
        each_gate = by_time(gate.expand(*drives.shape[:-1], -1), batch_sizes)
    times = range(length)[::-1] if reverse else range(length)
    stretch = stretch_length(length)
    h, states, ended = initial[: each_drive[times[0]].shape[0]], [], []
    for count, time in enumerate(times):
        if count % stretch == 0:
            step = new_step()
        rows, before = each_drive[time].shape[0], h.shape[0]
        if rows < before:  # Packed sequences end.
            h, done = h.split((rows, before - rows))
            ended.append(done)
        elif rows > before:  # In reverse, they begin.
            h = torch.cat((h, initial[before:rows]))
        h = step(h, each_drive[time], each_gate[time])
        states.append(h)
    join = torch.stack if batch_sizes is None else torch.cat
    all_states = join(states[::-1] if reverse else states)
    return all_states.contiguous(), torch.cat((h, *reversed(ended))).contiguous()
