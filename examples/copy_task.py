"""Trains the unitary RNN of Arjovsky, Shah and Bengio (2016) on the copy task.

The network reads ten symbols, waits through a delay, and must repeat them after a marker.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import torch_polar

SYMBOLS, BLANK, MARKER, LENGTH = 8, 8, 9, 10


def copy_batch(batch: int, delay: int) -> tuple[Tensor, Tensor]:
    """One-hot inputs and target classes, time first."""
    inputs = torch.full((delay + 2 * LENGTH, batch), BLANK)
    targets = inputs.clone()
    inputs[:LENGTH] = targets[-LENGTH:] = torch.randint(SYMBOLS, (LENGTH, batch))
    inputs[-LENGTH - 1] = MARKER
    return F.one_hot(inputs, MARKER + 1).float(), targets


class HandWrittenRNN(nn.Module):
    """h' = modReLU(W h + V x), with W = D3 R2 F^-1 D2 P R1 F D1."""

    permutation: Tensor

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.angles = nn.Parameter(torch.empty(3, hidden).uniform_(-math.pi, math.pi))
        self.reflections = nn.Parameter(torch.empty(2, hidden, 2).uniform_(-1, 1))
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(inputs, 2 * hidden)))
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.register_buffer("permutation", torch.randperm(hidden))

    def forward(self, x: Tensor) -> Tensor:
        d1, d2, d3 = torch_polar.polar(1, self.angles)
        v1, v2 = F.normalize(torch.view_as_complex(self.reflections), dim=-1)

        def reflect(h: Tensor, v: Tensor) -> Tensor:
            return h - 2 * (h @ v.conj()).unsqueeze(-1) * v

        drives = torch.complex(*(x @ self.weight).chunk(2, -1))
        h, states = torch.zeros_like(drives[0]), []
        for drive in drives:
            h = reflect(torch.fft.fft(d1 * h, norm="ortho"), v1)
            h = reflect(torch.fft.ifft(d2 * h[:, self.permutation], norm="ortho"), v2)
            z = d3 * h + drive
            modulus = z.abs()
            h = z * (F.relu(modulus + self.bias) / (modulus + 1e-5))
            states.append(h)
        return torch.stack(states)


def train(steps: int, delay: int, hidden: int, batch: int) -> list[float]:
    rnn, readout = HandWrittenRNN(MARKER + 1, hidden), nn.Linear(2 * hidden, BLANK + 1)
    optimizer = torch.optim.RMSprop([*rnn.parameters(), *readout.parameters()], 1e-3, alpha=0.9)
    losses = []
    for _ in (progress := trange(steps)):
        inputs, targets = copy_batch(batch, delay)
        logits = readout(torch.view_as_real(rnn(inputs)).flatten(2))
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return losses


def plot(losses: list[float], baseline: float, title: str, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(range(1, len(losses) + 1), losses, label="unitary RNN")
    axes.axhline(baseline, color="black", linestyle="--", label="baseline without memory")
    axes.set(xlabel="training step", ylabel="cross entropy", title=title)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--delay", type=int, default=100, help="the paper's T")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--batch", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("copy_task.png"))
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    losses = train(options.steps, options.delay, options.hidden, options.batch)
    baseline = LENGTH * math.log(SYMBOLS) / (options.delay + 2 * LENGTH)
    plot(losses, baseline, f"Copy task, T = {options.delay}", options.output)
    print(f"loss {losses[-1]:.4f}, baseline {baseline:.4f}; the curve is in {options.output}")


if __name__ == "__main__":
    main()
