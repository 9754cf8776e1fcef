"""What a polar tensor offers to code that asks for its memory: an error that names the way out."""

from typing import Any, NoReturn

import torch

NO_DATA_POINTER = (
    "a polar tensor is stored as magnitude and phase, so there is no memory of real and imaginary "
    "parts to point to. Use torch_polar.cart(z) for a plain tensor, or .clone() on a real view "
    "of z."
)


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(NO_DATA_POINTER)


class NoStorage(torch.UntypedStorage):
    """Has a size and an identity, which is all that torch asks of a wrapper's storage.

    The wrapper's real storage is a null pointer, which `plain.set_(storage)` would accept and the
    next op would read. This one is on the meta device, so `set_` refuses it.
    """

    data_ptr = share_memory_ = resize_ = fill_ = copy_ = clone = byteswap = refuse
    cpu = cuda = to = type = pin_memory = tolist = refuse
    __getitem__ = __setitem__ = __iter__ = __reduce__ = __deepcopy__ = refuse  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"[the storage of a polar tensor, of size {self.nbytes()}]"

    @staticmethod
    def of(storage: torch.UntypedStorage) -> "NoStorage":
        """The same one each time, so that aliases can be told by their storage."""
        known: NoStorage | None = vars(storage).get("stand_in")
        if known is None or known.nbytes() != storage.nbytes():
            known = vars(storage)["stand_in"] = NoStorage(storage.nbytes(), device="meta")
        return known
