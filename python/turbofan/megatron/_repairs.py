"""Mends what Megatron does wrong without Transformer Engine and Apex, or under torch.compile.

Eager code that worked before does just what it did.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.strategies import torch as torch_format
from megatron.core.models.bert import bert_model
from megatron.core.optimizer import distrib_optimizer
from megatron.core.tensor_parallel import inference_layers, layers, mappings, random
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import get_te_version, get_tensor_model_parallel_group_if_none

from ._patching import RELEASE

_EXCHANGES = [
    f"_{exchange}_along_{side}_dim"
    for exchange in ("split", "gather", "reduce_scatter")
    for side in ("first", "last")
]


class _Absent:
    """Stands for one of Transformer Engine's classes in `isinstance`. Nothing is one."""


def _group_without_a_compiled_warning(
    tp_group: Any, is_expert: bool = False, check_initialized: bool = True
) -> Any:
    if tp_group is None and not is_expert and torch.compiler.is_compiling():
        return parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    return get_tensor_model_parallel_group_if_none(tp_group, is_expert, check_initialized)


def _with_a_result_of_its_own(exchange: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """torch 2.11 compiles an autograd function to a gradient of zeros if its forward returns a tensor that
    has been through an in-place collective or an idle `contiguous()`. A copy has been through neither."""

    @functools.wraps(exchange)
    def wrapper(input_: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = exchange(input_, *args, **kwargs)
        return result.clone() if torch.compiler.is_compiling() and result is not input_ else result

    return wrapper


def _skipped_by_a_lone_rank(reduce: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """There it returns a view that autograd forbids editing, and an expert adds its bias to that in place."""

    @functools.wraps(reduce)
    def wrapper(input_: torch.Tensor, group: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        return input_ if group is not None and group.size() == 1 else reduce(input_, group, *args, **kwargs)

    return wrapper


def _summing_an_experts_bias_once(init: Callable[..., None]) -> Callable[..., None]:
    """Megatron also marks it for a sum over the tensor-parallel ranks. Those either hold other experts, or
    are among the replicas that the experts' own reduction covers."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if self.bias is not None and not self.bias.allreduce:
            self.bias.sequence_parallel = False

    return wrapper


def _by_dtype_alone(describe: Callable[..., Any]) -> Callable[..., Any]:
    """Up to 0.19 it passes all of a stored tensor's properties to `torch.empty`, which takes no strides."""

    @functools.wraps(describe)
    def wrapper(self: Any, checkpoint_dir: Any, metadata: Any = None) -> Any:
        metadata = metadata or torch_format._get_filesystem_reader(checkpoint_dir).read_metadata()
        tensors = {
            key: dataclasses.replace(entry, properties=SimpleNamespace(dtype=entry.properties.dtype))
            for key, entry in metadata.state_dict_metadata.items()
            if hasattr(entry, "properties")
        }
        return describe(self, checkpoint_dir, dataclasses.replace(metadata, state_dict_metadata=tensors))

    return wrapper


def _also_before_any_step(state_dict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Resuming begins by asking a new optimizer for its step, which torch's Adam has only after one."""

    @functools.wraps(state_dict)
    def wrapper(self: Any) -> Any:
        states = self.optimizer.state
        if states:
            return state_dict(self)
        states["no parameter"] = {"step": torch.zeros(())}
        try:
            return state_dict(self)
        finally:
            states.clear()

    return wrapper


def _with_a_step_for_each_parameter(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    """Megatron gives them all one tensor, which torch's Adam would then advance once for each."""

    @functools.wraps(load_state_dict)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        load_state_dict(self, *args, **kwargs)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()

    return wrapper


def _keeping_the_loaded_step(set_states: Callable[..., None]) -> Callable[..., None]:
    """Up to 0.19, loaded moments come with a step of 0, which would restart Adam's bias correction."""

    @functools.wraps(set_states)
    def wrapper(self: Any, model_param: torch.Tensor, tensors: dict[str, Any]) -> None:
        group, place = self.model_param_group_index_map[model_param]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][place]]
        set_states(self, model_param, {**tensors, "step": state["step"]} if "step" in state else tensors)

    return wrapper


def without_engines_fp8_state(init: Callable[..., None]) -> Callable[..., None]:
    """Up to 0.19, recomputing a norm or an activation takes `fp8=False` for a request to save that state."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.fp8 = False

    return wrapper


def _returning_no_parameter(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A recomputed MLP returns its bias. Autograd would make the checkpoint that parameter's origin, and the
    backward would then recurse until memory runs out."""

    @functools.wraps(forward)
    def wrapper(*args: Any) -> Any:
        outputs = forward(*args)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(out.clone() if isinstance(out, torch.nn.Parameter) else out for out in outputs)

    return wrapper


def repair_megatron() -> None:
    # 0.20 and 0.21 leave it None, and MLA's forward passes it to isinstance.
    if getattr(multi_latent_attention, "QuantizedTensor", _Absent) is None:
        multi_latent_attention.QuantizedTensor = _Absent
    # 0.16 takes its mock of Transformer Engine for the real one, and passes that to isinstance.
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False
    # 0.21's multi-token layer passes isinstance this mock of a class.
    if not isinstance(getattr(inference_layers, "InferenceColumnParallelLinear", _Absent), type):
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
    # 0.16 leaves it undefined, and the router compares it with None.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # 0.16's BERT compares that missing version with a number, for any attention but Megatron's own.
    if get_te_version() is None:
        bert_model.is_te_min_version = lambda *_: False
    # RowParallelLinear passes itself no group and then warns of that, which breaks a compiled graph.
    layers.get_tensor_model_parallel_group_if_none = _group_without_a_compiled_warning
    for name in _EXCHANGES:
        setattr(mappings, name, _with_a_result_of_its_own(getattr(mappings, name)))
    for name in ("reduce_from_tensor_model_parallel_region", "reduce_scatter_to_sequence_parallel_region"):
        setattr(layers, name, _skipped_by_a_lone_rank(getattr(layers, name)))
    layers.RowParallelLinear.__init__ = _summing_an_experts_bias_once(layers.RowParallelLinear.__init__)
    if RELEASE < (0, 21):
        loader = torch_format.TorchDistLoadShardedStrategy
        loader.load_tensors_metadata = _by_dtype_alone(loader.load_tensors_metadata)
    recompute = random.CheckpointFunction
    recompute.forward = staticmethod(_returning_no_parameter(recompute.forward))
    if not random.HAVE_TE:
        checkpoint = random.CheckpointWithoutOutput
        checkpoint.__init__ = without_engines_fp8_state(checkpoint.__init__)
    if not distrib_optimizer.HAVE_APEX_OR_TE:
        optimizer = distrib_optimizer.DistributedOptimizer
        optimizer.state_dict = _also_before_any_step(optimizer.state_dict)
        optimizer.load_state_dict = _with_a_step_for_each_parameter(optimizer.load_state_dict)
        set_states = optimizer._set_main_param_and_optimizer_states
        optimizer._set_main_param_and_optimizer_states = _keeping_the_loaded_step(set_states)
