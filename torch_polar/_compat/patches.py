"""Every function of torch's that the package replaces, for want of a hook that a subclass can use.

Importing the package installs none of them. The first polar tensor installs the eager patches, and
the first one that is traced installs the compiler's, so eager programs never load the compiler.

A replacement takes torch's own function as its first argument, `usual`, and passes on every call
that involves no polar tensor. _wiring.py says which function replaces which.

A target that a new torch has renamed is left alone. What needed it then raises: torch's own error,
or that of `require`. Where neither can, because torch would fail in silence and no code of ours is
on the way, installing the patch warns.
"""

import functools
import importlib
import inspect
import pkgutil
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_polar._compat import private
from torch_polar._compat.library import open_library


class Patch(NamedTuple):
    feature: str  # What needs it, as a user would say.
    targets: list[str]  # Each is a dotted name, or an op whose kernel is replaced.
    aliases: tuple[str, ...] = ()  # Further names that only some releases of torch have.
    warns_if_missing: bool = False


_AOT = "torch._functorch._aot_autograd"

EAGER = {
    "assign_data": Patch(
        "refusing `plain.data = polar`",
        ["aten::_has_compatible_shallow_copy_type"],
        warns_if_missing=True,
    ),
    "parametrize": Patch(
        "parametrizations that mix polar and plain tensors",
        ["torch.nn.utils.parametrize._maybe_set"],
    ),
    "torchscript_save": Patch(
        "refusing to save a polar tensor in TorchScript",
        [
            f"torch._C.{kind}.{method}"
            for kind in ("ScriptModule", "ScriptFunction")
            for method in ("save", "save_to_buffer")
        ],
        aliases=(
            "torch._C.ScriptModule._save_for_mobile",
            "torch._C.ScriptModule._save_to_buffer_for_mobile",
            "torch._C._save_jit_module",
            "torch._C._save_jit_module_to_bytes",
        ),
        warns_if_missing=hasattr(torch.jit, "save"),  # Torch 2.16 has dropped it.
    ),
    "async_save": Patch(
        "refusing a polar tensor in async_save",
        ["torch._C._has_storage_data"],
        warns_if_missing=torch.__version__ >= "2.16.0a0",  # Earlier ones refuse it themselves.
    ),
}

COMPILER = {
    "graph_results": Patch("polar results of a graph", ["torch.fx.Interpreter.output"]),
    "traced_tangent": Patch(
        "gradients of a compiled function's polar results",
        [f"{_AOT}.collect_metadata_analysis.coerce_tangent_and_suggest_memory_format"],
    ),
    "runtime_tangent": Patch(
        "gradients of a compiled function's polar results",
        [f"{_AOT}.runtime_wrappers.AOTDispatchAutograd.process_runtime_tangent"],
    ),
    "traced_gradients": Patch(
        "compiling a custom backward that returns a polar tensor",
        ["torch.autograd._engine_run_backward"],
    ),
    "copy_written_input": Patch(
        "compiled writes to a polar input that requires grad",
        [f"{_AOT}.graph_capture_wrappers.maybe_to_fresh_input"],
    ),
    "count_written_planes": Patch(
        "compiled writes to a polar input that requires grad",
        [f"{_AOT}.graph_compile.compute_inner_mutated_inp_indices_from_subclass_meta"],
    ),
    "returned_view": Patch(
        "returning a view of a polar tensor from a compiled function",
        [f"{_AOT}.runtime_wrappers.gen_alias_from_base"],
        aliases=(f"{_AOT}.standalone_runtime.gen_alias_from_base",),
    ),
    "aliased_results": Patch(
        "running eagerly a graph whose results are views of one tensor",
        ["torch._functorch.aot_autograd.requires_subclass_dispatch"],
    ),
    "saved_planes": Patch(
        "refusing a compiled backward pass after a write to a polar tensor that it needs",
        [f"{_AOT}.runtime_wrappers.AOTDispatchSubclassWrapper.post_compile"],
        warns_if_missing=True,
    ),
    "inductor_passes": Patch(
        "compiled code that makes no more passes over memory than eager mode",
        ["torch._dynamo.backends.common.aot_module_simplified"],
    ),
    "cache_key": Patch(
        "dropping cached graphs when torch_polar is upgraded",
        [f"{_AOT}.autograd_cache.AOTAutogradCacheDetails.__init__"],
        warns_if_missing=True,
    ),
}

TABLE = EAGER | COMPILER
REPLACEMENTS: dict[str, Callable[..., Any]] = {}

_is_installed: dict[str, bool] = {}  # For each patch that has been tried.
_replaced: dict[int, Callable[..., Any]] = {}
_lock = threading.RLock()
_ATEN = open_library("aten", "IMPL")


def _replacement(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return REPLACEMENTS[name](usual, *args, **kwargs)

    return _replaced.setdefault(id(usual), replacement)  # Two names for it stay one function.


def _replace_kernel(name: str, op: str) -> None:
    # This key comes first for any Python subclass, and is absent when all tensors are plain.
    key = "PythonTLSSnapshot"
    usual = torch.library.get_kernel(op, key).call_boxed
    _ATEN.impl(op, _replacement(name, usual), key, with_keyset=True)


def _replace_attribute(name: str, target: str) -> None:
    path, _, attribute = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    new = _replacement(name, getattr(owner, attribute))
    is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
    setattr(owner, attribute, staticmethod(new) if is_static else new)


def _replace(name: str, target: str) -> bool:
    """Returns whether this torch has the target."""
    try:
        (_replace_kernel if "::" in target else _replace_attribute)(name, target)
    except (ImportError, AttributeError, RuntimeError):
        return False
    return True


def _unsupported(name: str) -> str:
    patch = TABLE[name]
    return (
        f"torch_polar cannot support {patch.feature} on torch {torch.__version__}, which lacks "
        f"{' or '.join(patch.targets)}: upgrade torch_polar"
    )


@functools.cache  # Every new polar tensor calls it.
def install(is_traced: bool = False) -> None:
    with _lock, private.no_dispatch_modes():  # Importing the compiler makes tensors.
        if is_traced:
            importlib.import_module("torch._dynamo")  # The targets cannot be imported before it.
        for name, patch in (TABLE if is_traced else EAGER).items():
            if name not in _is_installed:
                found = {t: _replace(name, t) for t in (*patch.targets, *patch.aliases)}
                _is_installed[name] = all(found[target] for target in patch.targets)
                if patch.warns_if_missing and not _is_installed[name]:
                    warnings.warn(_unsupported(name), stacklevel=1)


def require(*names: str) -> None:
    """Raises if torch lacks the target of one of these patches."""
    for name in names:
        if not _is_installed[name]:
            raise NotImplementedError(_unsupported(name))
