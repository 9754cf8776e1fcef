"""torch.distributed's ops, which write to their arguments later, and do not say so."""

from typing import Any

import torch

from torch_polar import _torch_private as private
from torch_polar._torch_private import Op
from torch_polar.dispatch.fallback import Conversion, fall_back, map_tensors, tensors_in, written_by
from torch_polar.tensors import PlanarTensor

NAMESPACES = ("c10d", "_c10d_functional")


def collective(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Converts, runs, waits and writes back: a collective that fills a polar tensor is blocking."""
    if op.namespace == "c10d":
        # All but send put their result in their first argument.
        written = [] if private.name_of(op) == "send" else list(tensors_in(args[0]))
    else:
        written = written_by(op, args, kwargs)
    if not any(isinstance(tensor, PlanarTensor) for tensor in written):
        return fall_back(op, *args, **kwargs)
    with private.lazy_bits_enabled():
        call = Conversion(op, args, kwargs, written)
        if op.namespace != "c10d":
            map_tensors(torch.ops._c10d_functional.wait_tensor, call.result)
        else:
            work = call.result[-1] if isinstance(call.result, tuple) else call.result
            torch.distributed.Work.unbox(work).wait()
        # The sender rounds as the receivers do, so that all ranks end with the same bits.
        return call.commit(keep_unchanged=False)
