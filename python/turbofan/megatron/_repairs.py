"""Mends what Megatron does wrong without Transformer Engine and Apex, or under torch.compile.

Each fault is a row in `_compat/megatron.py`. Eager code that worked before does just what it did.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state

from .._compat import Function
from .._compat import megatron as rows


class _Absent:
    """Stands for one of Transformer Engine's classes in `isinstance`. Nothing is one."""


def _without_a_compiled_warning(find_group: Function) -> Function:
    @functools.wraps(find_group)
    def wrapper(tp_group: Any, is_expert: bool = False, check_initialized: bool = True) -> Any:
        if tp_group is None and not is_expert and torch.compiler.is_compiling():
            return parallel_state.get_tensor_model_parallel_group(check_initialized=False)
        return find_group(tp_group, is_expert, check_initialized)

    return wrapper


def _with_a_result_of_its_own(exchange: Function) -> Function:
    """torch 2.11 compiles an autograd function to a gradient of zeros if its forward returns a tensor that
    has been through an in-place collective or an idle `contiguous()`. A copy has been through neither."""

    @functools.wraps(exchange)
    def wrapper(input_: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result: torch.Tensor = exchange(input_, *args, **kwargs)
        return result.clone() if torch.compiler.is_compiling() and result is not input_ else result

    return wrapper


def _skipped_by_a_lone_rank(reduce: Function) -> Function:
    """There it returns a view that autograd forbids editing, and an expert adds its bias to that in place."""

    @functools.wraps(reduce)
    def wrapper(input_: torch.Tensor, group: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        return input_ if group is not None and group.size() == 1 else reduce(input_, group, *args, **kwargs)

    return wrapper


def _summing_an_experts_bias_once(init: Function) -> Function:
    """Megatron also marks it for a sum over the tensor-parallel ranks. Those either hold other experts, or
    are among the replicas that the experts' own reduction covers."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if self.bias is not None and not self.bias.allreduce:
            self.bias.sequence_parallel = False

    return wrapper


def _by_dtype_alone(describe: Function) -> Function:
    """It passes all of a stored tensor's properties to `torch.empty`, which takes no strides."""

    @functools.wraps(describe)
    def wrapper(self: Any, checkpoint_dir: Any, metadata: Any = None) -> Any:
        metadata = metadata or rows.METADATA_READER.get()(checkpoint_dir).read_metadata()
        tensors = {
            key: dataclasses.replace(entry, properties=SimpleNamespace(dtype=entry.properties.dtype))
            for key, entry in metadata.state_dict_metadata.items()
            if hasattr(entry, "properties")
        }
        return describe(self, checkpoint_dir, dataclasses.replace(metadata, state_dict_metadata=tensors))

    return wrapper


def _also_before_any_step(state_dict: Function) -> Function:
    """Resuming begins by asking a new optimizer for its step, which torch's Adam has only after one."""

    @functools.wraps(state_dict)
    def wrapper(self: Any) -> Any:
        states = self.optimizer.state
        if states:
            return state_dict(self)
        rows.SHARED_STEP.require()
        rows.LOST_STEP.require()
        states["no parameter"] = {"step": torch.zeros(())}
        try:
            return state_dict(self)
        finally:
            states.clear()

    return wrapper


def _with_a_step_for_each_parameter(load_state_dict: Function) -> Function:
    """Megatron gives them all one tensor, which torch's Adam would then advance once for each."""

    @functools.wraps(load_state_dict)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        load_state_dict(self, *args, **kwargs)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()

    return wrapper


def _keeping_the_loaded_step(set_states: Function) -> Function:
    """Loaded moments come with a step of 0."""

    @functools.wraps(set_states)
    def wrapper(self: Any, model_param: torch.Tensor, tensors: dict[str, Any]) -> None:
        group, place = self.model_param_group_index_map[model_param]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][place]]
        set_states(self, model_param, {**tensors, "step": state["step"]} if "step" in state else tensors)

    return wrapper


def without_engines_fp8_state(init: Function) -> Function:
    """Recomputing a norm or an activation takes `fp8=False` for a request to save that state."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.fp8 = False

    return wrapper


def _returning_no_parameter(forward: Function) -> Function:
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
    rows.MLA_QUANTIZED_TENSOR.replace(_Absent)
    rows.MLA_HAS_ENGINE.replace(False)
    rows.MTP_INFERENCE_LINEAR.replace(lambda module: False)
    rows.ROUTER_GEMM.replace(None)
    rows.BERT_ENGINE_VERSION.replace(lambda *_: False)
    rows.RECOMPUTED_FP8_STATE.wrap(without_engines_fp8_state)
    rows.UNSTEPPED_OPTIMIZER.wrap(_also_before_any_step)
    rows.SHARED_STEP.wrap(_with_a_step_for_each_parameter)
    rows.LOST_STEP.wrap(_keeping_the_loaded_step)
    rows.GROUP_WARNING.wrap(_without_a_compiled_warning)
    rows.EXCHANGES.wrap(_with_a_result_of_its_own)
    rows.LONE_RANKS_SUM.wrap(_skipped_by_a_lone_rank)
    rows.EXPERTS_BIAS.wrap(_summing_an_experts_bias_once)
    rows.RECOMPUTED_BIAS.wrap(lambda forward: staticmethod(_returning_no_parameter(forward)))
    rows.STORED_STRIDES.wrap(_by_dtype_alone)
    rows.BUILT_HELPERS.replace(lambda: None)
