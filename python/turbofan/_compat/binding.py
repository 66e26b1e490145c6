"""torch's private names that the binding's C++ uses. Each target is a header of torch's, and a name in it."""

import re
from pathlib import Path

import torch

from . import Row
from .torch import TORCH

_NO_BUILD = "The binding does not build, and the compiler names what is missing."


class Declared(Row):
    def finds(self, target: str) -> bool:
        header, _, name = target.partition(":")
        paths = (Path(torch.__file__).parent / "include").glob(header)
        return any(re.search(rf"\b{name}\b", path.read_text(errors="replace")) for path in paths)


CUDNN_HANDLE = Declared(
    TORCH,
    "ATen/cudnn/Handle.h:getCudnnHandle",
    symptom="cuDNN's attention has no handle on torch's stream.",
    if_gone="The symbol is weak, so the binding loads, and has no cudnn back end.",
)
CUBLASLT_HANDLE = Declared(
    TORCH,
    "ATen/cuda/CUDAContextLight.h:getCurrentCUDABlasLtHandle",
    symptom="A product is added to main_grad or to a residual by a kernel of its own.",
    if_gone="The symbol is weak, so the binding loads, and does that.",
)
SCALED_GEMMS = Declared(
    TORCH,
    *("ATen/ops/_scaled_mm.h:_scaled_mm", "ATen/ops/_scaled_mm_v2.h:_scaled_mm_v2"),
    symptom="The FP8 and FP4 products do not reach the vendor's GEMM.",
    if_gone=_NO_BUILD,
)
UNSAFE_VIEW = Declared(
    TORCH,
    "ATen/ops/_unsafe_view.h:_unsafe_view_symint",
    symptom="A linear layer's result is a view, which autograd forbids editing in place.",
    if_gone=_NO_BUILD,
)
GPU_HOOKS = Declared(
    TORCH,
    "ATen/detail/CUDAHooksInterface.h:getCUDAHooks",
    symptom="The GPU's vendor and CUDA's version are unknown without GPU headers.",
    if_gone=_NO_BUILD,
)
DISPATCH_GUARD = Declared(
    TORCH,
    "c10/core/impl/LocalDispatchKeySet.h:ExcludeDispatchKeyGuard",
    symptom="Autocast changes the dtypes of the ATen calls inside our operators.",
    if_gone=_NO_BUILD,
)
FORWARD_MODE = Declared(
    TORCH,
    *("ATen/core/TensorBody.h:_fw_grad", "c10/core/AutogradState.h:get_tls_state"),
    symptom="A forward-mode tangent is dropped, and a reentrant checkpoint passes for no_grad.",
    if_gone=_NO_BUILD,
)
VERSION_BUMP = Declared(
    TORCH,
    "torch/csrc/autograd/variable.h:bump_version",
    symptom="A backward uses a saved tensor that an in-place operator has overwritten.",
    if_gone=_NO_BUILD,
)
GRAPH_EDGES = Declared(
    TORCH,
    "torch/csrc/autograd/variable.h:set_gradient_edge",
    "torch/csrc/autograd/*.h:get_current_node",  # it has moved between them
    symptom="A second derivative through our backward is zero, and not refused.",
    if_gone=_NO_BUILD,
)
GRAPH_TASK = Declared(
    TORCH,
    "torch/csrc/autograd/graph_task.h:get_current_graph_task_id",
    "torch/csrc/autograd/graph_task.h:get_current_graph_task_keep_graph",
    "ATen/SavedTensorHooks.h:get_hooks",
    "ATen/SequenceNumber.h:peek",
    "ATen/record_function.h:currentThreadId",
    "torch/csrc/autograd/*.h:sequence_nr",
    "torch/csrc/autograd/*.h:thread_id",
    symptom="A recomputed forward takes new delayed scales, and not its first pass's.",
    if_gone=_NO_BUILD,
)
LEAF_HOOKS = Declared(
    TORCH,
    "torch/csrc/autograd/functions/accumulate_grad.h:AccumulateGrad",
    "torch/csrc/autograd/custom_function.h:ctx_",
    "torch/csrc/autograd/graph_task.h:get_current_graph_task_exec_info",
    *(f"torch/csrc/autograd/*.h:{name}" for name in ("pre_hooks", "post_hooks", "tensor_pre_hooks")),
    "torch/csrc/autograd/*.h:tensor_post_acc_grad_hooks",
    symptom="A norm adds to main_grad a gradient that a hook or autograd.grad was to be given.",
    if_gone=_NO_BUILD,
)
COLLECTIVES = Declared(
    TORCH,
    "torch/csrc/distributed/c10d/GroupRegistry.hpp:resolve_process_group",
    "torch/csrc/distributed/c10d/ProcessGroup.hpp:_allgather_base",
    "torch/csrc/distributed/c10d/ProcessGroup.hpp:_reduce_scatter_base",
    symptom="An operator cannot find its group by name, nor gather into or scatter from one tensor.",
    if_gone=_NO_BUILD,
)
