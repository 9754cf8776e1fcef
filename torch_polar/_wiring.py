"""Connects the tensor types to the layers above them. Importing the package runs it.

tensors/ can import none of those layers, since they all need the types. So each method by which
torch calls back into the package is attached here, and nowhere else.
"""

import inspect
import sys

import torch

from torch_polar import parameters, serialization
from torch_polar._compat import patches, private
from torch_polar.autograd import hooks, overrides, short_path
from torch_polar.autograd.torch_function import torch_function
from torch_polar.dispatch import torch_dispatch
from torch_polar.nn import functional  # noqa: F401 (the short path serves its modrelu)
from torch_polar.primitives import native
from torch_polar.recurrent import old_programs  # noqa: F401
from torch_polar.tensors import PlanarTensor, PolarTensor, RealView
from torch_polar.tracing import (
    aliases,
    api_ops,
    boundary,
    cache,
    carving,
    derivatives,
    graphs,
    inductor,
    saved_planes,
    tangent,
)

_METHODS = {
    "__new__": staticmethod(parameters.new_parameter),
    # Every op.
    "__torch_function__": classmethod(torch_function),
    "__torch_dispatch__": classmethod(torch_dispatch),
    # Saving and copying.
    "__reduce_ex__": serialization.reduce,
    "__deepcopy__": serialization.deepcopy,
    # Entering and leaving a compiled graph.
    "__tensor_flatten__": boundary.flatten,
    "__tensor_unflatten__": classmethod(boundary.unflatten),
    "__coerce_same_metadata_as_tangent__": tangent.as_plain_gradient,
    "_view_func_unsafe": aliases.remake_input,
    "_stable_hash_for_caching": cache.describe_input,
    # What our own lower layers call while they are traced.
    "_carve": staticmethod(carving.carve),
    "_record_constant": staticmethod(graphs.record_constant),
    "_record_product_gradient": derivatives.record_product_gradient,
}
for _name, _method in _METHODS.items():
    setattr(PlanarTensor, _name, _method)

# Compiled autograd calls these methods while Dynamo is watching for Python code to compile.
for _method in vars(PlanarTensor).values():
    if inspect.isfunction(_function := getattr(_method, "__func__", _method)):
        private.never_compile_alone(_function)

# opt_einsum, autoray and PennyLane choose a back end by the first word of a type's module, and
# take any that they do not know for NumPy's. So the types go by a second name of their modules,
# under `torch`. Pickle finds that name in sys.modules, and fx's generated code as an attribute.
torch.torch_polar = sys.modules["torch_polar"]  # type: ignore[attr-defined]
for _type in (PolarTensor, RealView):
    sys.modules[f"torch.{_type.__module__}"] = sys.modules[_type.__module__]
    _type.__module__ = f"torch.{_type.__module__}"

api_ops.define()
overrides.OVERRIDES.update(derivatives.OVERRIDES)

# Nothing is replaced until there is a polar tensor.
patches.REPLACEMENTS.update(
    assign_data=hooks.can_take_data,
    parametrize=hooks.store_parametrized,
    torchscript_save=graphs.save_script,
    async_save=hooks.has_storage_data,
    graph_results=graphs.return_results,
    traced_tangent=tangent.trace_tangent,
    runtime_tangent=tangent.pass_tangent,
    traced_gradients=tangent.return_gradients,
    copy_written_input=aliases.copy_written_input,
    count_written_planes=aliases.count_written_planes,
    returned_view=aliases.remake_result,
    aliased_results=aliases.refuse_aliased_results,
    saved_planes=saved_planes.watch_saved_planes,
    inductor_passes=inductor.spare_passes,
    cache_key=cache.add_source_to_key,
)

if native:
    short_path.install(native)
