"""Fits a phase-only hologram whose far field is a photograph.

A spatial light modulator delays each pixel of a laser beam, and a lens takes the Fourier transform.
Gradient descent finds the delays for which the light forms the picture.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from sequence_tasks import positive
from torch import Tensor
from tqdm import trange

import torch_polar

GAMMA = 2.2  # Pixel values to light.
MARGIN = 16  # Around the picture, stray light is free to land.


def load(path: Path, size: int) -> Tensor:
    """Grey levels from 0 to 1, upright, no larger than `size` on either side."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.has_transparency_data and not image.mode.startswith("I"):
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("F")
    image.thumbnail((size, size))
    levels = torch.from_numpy(np.array(image)).clamp(min=0)
    if levels.max() == 0:
        raise ValueError("it is all black, so there is no light to steer")
    return levels / levels.max()


def far_field(angle: Tensor) -> Tensor:
    """The amplitude of the light where the picture is."""
    field = torch.fft.fftshift(torch.fft.fft2(torch_polar.cis(angle), norm="ortho"))
    return torch_polar.to_polar(field).abs()[MARGIN:-MARGIN, MARGIN:-MARGIN]


def fit(picture: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The hologram's angles, and the picture that they give."""
    target = picture ** (GAMMA / 2)
    angle = (2 * torch.pi * torch.rand([n + 2 * MARGIN for n in target.shape])).requires_grad_()
    scale = (0.8 * angle.numel() / target.square().sum()).sqrt()  # It gets 80% of the light.
    optimizer = torch.optim.Adam([angle], lr=0.3)
    for _ in (progress := trange(steps, desc="hologram")):
        loss = F.mse_loss(far_field(angle), scale * target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.5f}", refresh=False)
    angle = angle.detach()
    return torch_polar.cis(angle).angle(), (far_field(angle) / scale) ** (2 / GAMMA)


def plot(picture: Tensor, angle: Tensor, result: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    panels = {"target": picture, "phase of the hologram": angle, "reconstruction": result}
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        low, high, colours = (-np.pi, np.pi, "twilight") if values is angle else (0, 1, "gray")
        axes.imshow(values.numpy(), cmap=colours, vmin=low, vmax=high)
        axes.set_title(title)
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def main() -> None:
    portrait = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=portrait, help="a photograph")
    parser.add_argument("--size", type=positive, default=480, help="its longer side, in pixels")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--output", type=Path, default=Path("hologram.png"))
    options = parser.parse_args()
    try:
        picture = load(options.image, options.size)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.image}: {error}")
    torch.manual_seed(0)
    angle, result = fit(picture, options.steps)
    plot(picture, angle, result, options.output)
    psnr = -10 * F.mse_loss(result.clamp(max=1), picture).log10()
    print(f"PSNR {psnr:.1f} dB. The pictures are in {options.output}")


if __name__ == "__main__":
    main()
