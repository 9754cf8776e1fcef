"""The private torch APIs that the package calls, under names that say what they do.

Those that it replaces are in patches.py.
"""

import contextlib
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _device, _python_dispatch

if torch.__version__ < "2.11.0a0":
    raise ImportError(f"torch_polar needs torch 2.11 or newer, but this is {torch.__version__}")


def _if_present[F: Callable](find: Callable[[], F]) -> F:
    """A function that few features need. If torch has renamed it, only a call of it raises."""
    try:
        return find()
    except AttributeError as error:
        message = f"torch_polar cannot do this on torch {torch.__version__} ({error}): upgrade it"

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(message)

    return missing  # type: ignore[return-value]


Op = torch._ops.OpOverload
TensorBase = torch._C.TensorBase
DeviceMode = _device.DeviceContext
TRACING_TYPES = (FakeTensor, FunctionalTensor)

no_torch_function = torch._C.DisableTorchFunctionSubclass
torch_function_enabled = torch._C._is_torch_function_enabled
is_jit_tracing = torch._C._is_tracing
below_autograd = torch._C._AutoDispatchBelowAutograd
current_autograd_node = torch._C._current_autograd_node
forbid_data_access = torch._C._set_throw_on_mutable_data_ptr
no_dispatch_modes = _python_dispatch._disable_current_modes
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg
negated_view = torch._neg_view
share_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
tree_leaves = pytree.tree_leaves
tree_map_only = pytree.tree_map_only

add_repr_suffixes = _if_present(lambda: torch._tensor_str._add_suffixes)
assert_on_device = _if_present(lambda: torch._assert_async)
can_set_data = _if_present(lambda: torch._has_compatible_shallow_copy_type)
copy_with_strides = _if_present(lambda: torch.ops.prims.copy_strided.default)
elementwise_strides = _if_present(lambda: torch._prims_common.compute_elementwise_output_strides)
format_values = _if_present(lambda: torch._tensor_str._tensor_str)
native_einsum = _if_present(lambda: torch._C._VariableFunctions.einsum)  # type: ignore[attr-defined]
native_pad = _if_present(lambda: torch._C._nn.pad)  # What Dynamo records for F.pad.
no_functionalization = _if_present(lambda: functional_tensor.disable_functional_mode)
swap_implementations = _if_present(lambda: torch._C._swap_tensor_impl)
untracked_view = _if_present(lambda: torch.ops.aten._unsafe_view.default)


def constant_under_dynamo[F: Callable](function: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def make_wrapper[T: Tensor](
    cls: type[T],
    geometry: tuple[Sequence[int], Sequence[int], int],
    dtype: torch.dtype,
    device: torch.device,
    storage_bytes: int | None,
) -> T:
    """A tensor of a subclass, with this geometry and no data."""
    sizes, strides, offset = geometry
    return Tensor._make_wrapper_subclass(
        cls, sizes, strides, offset, dtype=dtype, device=device, storage_size=storage_bytes
    )  # type: ignore[return-value]


def storage_id(tensor: Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined, no-any-return]


def with_version_of(wrapper: Tensor, values: Tensor) -> Tensor:
    """An alias of `values` that autograd takes for changed whenever `wrapper` is written to."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
        if wrapper.is_inference():  # It has no version.
            return values
        alias = torch.detach(wrapper)  # A plain tensor, which shares the version counter.
        alias.data = values
    return alias


def is_functional(tensor: Tensor) -> bool:
    """Whether AOTAutograd is tracing it. See Note [How a program is traced] in tracing/."""
    return type(tensor) is FunctionalTensor


def was_written(tensor: Tensor) -> bool:
    """Whether it is functional, and the graph so far has written to its storage."""
    return type(tensor) is FunctionalTensor and torch._functionalize_has_data_mutation(tensor.elem)  # type: ignore[attr-defined]


def is_in_backward_pass(node: torch.fx.Node) -> bool:
    """Of a graph that AOTAutograd has traced, and not yet split in two."""
    return node.meta.get("partitioner_tag") == "is_backward"


def example_of(size: int) -> int:
    """The value that a dynamic size has in the call being traced. Reading it adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def always_holds(condition: bool) -> bool:
    """Whether a condition on dynamic sizes is true for all of their values. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(condition)


def is_view(tensor: Tensor) -> bool:
    """As autograd sees it."""
    return tensor._is_view()


def copy_creation_meta(view: Tensor, other: Tensor) -> None:
    """Autograd refuses writes to some views, as to those made under no_grad. `other` follows."""
    autograd: Any = torch._C._autograd
    autograd._set_creation_meta(other, autograd._get_creation_meta(view))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_recording_calls() -> bool:
    """Whether export is recording ops ahead of the dispatcher, and is not inside one of them."""
    return torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch) and bool(
        torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def has_dispatch_modes() -> bool:
    return _python_dispatch._get_current_dispatch_mode() is not None


def user_dispatch_modes() -> tuple[type, ...]:
    """The types of the active dispatch modes, but for those that torch traces with."""
    if not torch._C._len_torch_dispatch_stack():
        return ()
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return tuple(type(mode) for mode in modes if not mode.is_infra_mode())


_LAZY_KEYS = (
    DispatchKeySet(DispatchKey.Conjugate)
    | DispatchKeySet(DispatchKey.Negative)
    | DispatchKeySet(DispatchKey.ZeroTensor)
)


def _keys_enabled(keys: DispatchKeySet) -> AbstractContextManager[None]:
    """Switches back on some of the dispatch keys that torch has excluded in this thread."""
    return torch._C._ForceDispatchKeyGuard(  # type: ignore[no-any-return]
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set() - keys,
    )


def lazy_bits_enabled() -> AbstractContextManager[None]:
    """Inside __torch_dispatch__ torch ignores the conj, neg and zero bits that kernels need."""
    return _keys_enabled(_LAZY_KEYS)


def autograd_enabled() -> AbstractContextManager[None]:
    """Inside the kernel of an op, autograd records nothing, and vmap may be switched off."""
    keys = _LAZY_KEYS
    for key in (
        DispatchKey.AutogradFunctionality,
        DispatchKey.ADInplaceOrView,
        DispatchKey.FuncTorchBatched,
        DispatchKey.FuncTorchDynamicLayerFrontMode,
        DispatchKey.FuncTorchDynamicLayerBackMode,
    ):
        keys |= DispatchKeySet(key)
    return _keys_enabled(keys)


def inference_mode_set_to(enabled: bool) -> AbstractContextManager[None]:
    return torch._C._InferenceMode(enabled)  # type: ignore[return-value]


class Argument(NamedTuple):
    name: str
    type: str
    is_written: bool
    is_out: bool
    is_keyword: bool


def arguments_of(op: Op) -> list[Argument]:
    return [
        Argument(
            a.name,
            str(a.type),
            a.alias_info is not None and a.alias_info.is_write,
            a.is_out,
            a.kwarg_only,
        )
        for a in op._schema.arguments
    ]


def overloads_of(name: str) -> list[str]:
    """The full name of each overload of an op, as "aten::select.int" for "aten::select"."""
    schemas = torch._C._jit_get_schemas_for_operator(name)
    return sorted(f"{name}.{schema.overload_name}".removesuffix(".") for schema in schemas)


def callable_of(op: Op) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op


def name_of(op: Op) -> str:
    """Without namespace or overload."""
    return op._opname


def is_composite(op: Op) -> bool:
    """Whether torch defines the op only in terms of other ops."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and has(name, DispatchKey.CompositeImplicitAutograd)
        and not has(name, DispatchKey.CPU)
    )


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op's C++ definition, as eager mode does, not a Python one for tracing."""
    keys, tracking = _LAZY_KEYS, DispatchKey.ADInplaceOrView
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), tracking):
        keys |= DispatchKeySet(tracking)  # Only the ops inside can track its views and writes.
    with _keys_enabled(keys):
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether hooks of its own run when it is called, or in the backward pass of that call."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_transforming() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_forward_mode() -> bool:
    """Whether forward-mode AD is at work, by way of torch.func or not."""
    return torch.autograd.forward_ad._current_level >= 0


_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")  # type: ignore[attr-defined]


def is_batching_gradients() -> bool:
    """Whether `is_grads_batched` is at work. It has a vmap of its own, older than torch.func's."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)


def single_level_apply(function: Any) -> Callable[..., Any]:
    """Like `function.apply`, but it records a node for the current level of torch.func only."""
    methods = {name: vars(function)[name] for name in ("forward", "backward")}
    single: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)

    def apply(*arguments: Any) -> Any:
        with torch._functorch.utils.enable_single_level_autograd_function():
            return single.apply(*arguments)

    return apply


def current_vmap() -> tuple[int, int]:
    """In a batching kernel: the level of the vmap at work, and its number of samples."""
    interpreter = torch._C._functorch.peek_interpreter_stack()
    return interpreter.level(), torch._C._functorch.CVmapInterpreterPtr(interpreter).batchSize()


unwrap_batch = _if_present(lambda: torch._C._functorch._unwrap_batched)
wrap_batch = _if_present(lambda: torch._C._functorch._add_batch_dim)
_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


def below_vmap() -> AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(_BATCHED)  # type: ignore[no-any-return]


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for a batch: under torch.func, or under `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def call_in_compiled_autograd(
    compiler: Any, name: str, function: Callable[..., Any], tensors: list[Any], results: int
) -> Sequence[Tensor]:
    """Adds `function(tensors)` to the graph, as torch does for a node written in C++."""
    bound = compiler.bind_function(name, function, is_custom_function=True, is_traceable=True)
    return compiler.apply_functional(bound, tensors, (), [None] * results)


def unwrap_transforms(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Stops Dynamo from compiling `function`, and all that it calls, when eager code calls it.

    Dynamo may still inline it into a caller that it is compiling.
    """
    with contextlib.suppress(AttributeError):  # Only compiled programs would miss it.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def cannot_trace(message: str) -> Exception:
    """An error on which Dynamo runs the code eagerly, unless it was asked for one graph."""
    return torch._subclasses.fake_tensor.UnsupportedMutationAliasingException(message)


def set_collate_function(cls: type, collate: Callable[..., Any]) -> None:
    """How a DataLoader batches this type. Torch documents the table, in a private module."""
    with contextlib.suppress(AttributeError):  # A worker then raises on a batch of this type.
        torch.utils.data._utils.collate.default_collate_fn_map[cls] = collate


def contents_of_script(script: Any) -> list[Any]:
    """The attributes and the tensor constants of a TorchScript module or function."""
    c: Any = torch._C
    modules = [script] if isinstance(script, c.ScriptModule) else []
    functions, found = [] if modules else [script], []
    for module in modules:  # The list grows on the way.
        modules += [child for _, child in c.ModuleDict(module).items()]
        functions += map(module._get_method, module._method_names())
        found += [*c.ParameterDict(module).items(), *c.BufferDict(module).items()]
    # This finds the other attributes too, but fails if a loaded one has a class that Python lacks.
    with contextlib.suppress(RuntimeError):
        found += c._jit_debug_module_iterators(script)["named_attributes_r"] if modules else []
    for graph in (function.inlined_graph for function in functions):
        nodes = [n for n in graph.findAllNodes("prim::Constant") if n.hasAttribute("value")]
        found += [node.t("value") for node in nodes if node.kindOf("value") == "t"]
    return tree_leaves(found)


def past_torch_function(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that skips its own __torch_function__ check.

    Unlike `no_torch_function`, that leaves the hook on for whatever the function calls.
    """
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(
        function.__code__, function.__globals__ | checks, function.__name__, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def wait_for_collective(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)  # type: ignore[no-any-return]


def pass_on_source_rank(work: Any, wrapper: Any) -> None:
    """dist.recv asks its Work who sent the message."""
    wrapper._source_rank = work._source_rank
