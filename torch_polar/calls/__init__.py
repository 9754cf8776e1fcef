"""What happens above autograd. Importing installs it."""

from torch_polar.calls import entry, hooks  # noqa: F401
