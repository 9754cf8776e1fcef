"""Trains the unitary RNN of Arjovsky, Shah and Bengio (2016) on the adding task.

The network reads numbers between 0 and 1, of which one in each half is marked, and must give the
sum of those two.
"""

import torch
import torch.nn.functional as F
from sequence_tasks import Model, Task, parser, run
from torch import Tensor


def adding_batch(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Pairs of a number and its mark, time first; and the sums."""
    numbers, marks = torch.rand(length, batch), torch.zeros(length, batch)
    for half in marks.chunk(2):
        half.scatter_(0, torch.randint(len(half), (1, batch)), 1)
    return torch.stack((numbers, marks), -1), (numbers * marks).sum(0)


def adding_task(batch: int, length: int) -> Task:
    def loss(model: Model) -> Tensor:
        inputs, sums = adding_batch(batch, length)
        states, _ = model.rnn(inputs)
        return F.mse_loss(model.readout(states[-1]).squeeze(-1), sums)

    return Task(
        f"Adding task, T = {length}",
        inputs=2,
        outputs=1,
        lstm_size=128,
        loss=loss,
        loss_name="mean squared error",
        baseline=1 / 6,  # The variance of the sum.
    )


def main() -> None:
    arguments = parser(__doc__, steps=6000, hidden=512, output="adding_task.png")
    arguments.add_argument("--length", type=int, default=100, help="the paper's T")
    options = arguments.parse_args()
    if options.length < 2:
        arguments.error("--length must be at least 2")
    run(adding_task(options.batch, options.length), options)


if __name__ == "__main__":
    main()
