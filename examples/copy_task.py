"""Trains the unitary RNN of Arjovsky, Shah and Bengio (2016) on the copy task.

The network reads ten symbols, waits through a delay, and must repeat them after a marker.
"""

import math

import torch
import torch.nn.functional as F
from sequence_tasks import Model, Task, parser, positive, run
from torch import Tensor

SYMBOLS, BLANK, MARKER, LENGTH = 8, 8, 9, 10


def copy_batch(batch: int, delay: int) -> tuple[Tensor, Tensor]:
    """One-hot inputs and target classes, time first."""
    inputs = torch.full((delay + 2 * LENGTH, batch), BLANK)
    targets = inputs.clone()
    inputs[:LENGTH] = targets[-LENGTH:] = torch.randint(SYMBOLS, (LENGTH, batch))
    inputs[-LENGTH - 1] = MARKER
    return F.one_hot(inputs, MARKER + 1).float(), targets


def copy_task(batch: int, delay: int) -> Task:
    def loss(model: Model) -> Tensor:
        inputs, targets = copy_batch(batch, delay)
        states, _ = model.rnn(inputs)
        return F.cross_entropy(model.readout(states).flatten(0, 1), targets.flatten())

    return Task(
        f"Copy task, T = {delay}",
        inputs=MARKER + 1,
        outputs=BLANK + 1,
        lstm_size=40,
        loss=loss,
        loss_name="cross entropy",
        baseline=LENGTH * math.log(SYMBOLS) / (delay + 2 * LENGTH),
    )


def main() -> None:
    arguments = parser(__doc__, steps=300, hidden=128, output="copy_task.png")
    arguments.add_argument("--delay", type=positive, default=100, help="the paper's T")
    options = arguments.parse_args()
    run(copy_task(options.batch, options.delay), options)


if __name__ == "__main__":
    main()
