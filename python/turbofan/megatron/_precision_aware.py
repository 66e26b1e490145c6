"""Megatron's precision-aware optimizer on our Adam: its config, and its state in checkpoints.

A checkpoint holds what Transformer Engine's would. That is fp32, except that the default format has a
master weight's remainders as they are. The fp32 copies are made one by one, and kept on the host.
"""

import copy
import functools
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import Function
from .._compat import megatron_optim as rows
from ..ops._optim import State, shards
from ._adam import MASTER, MOMENTS, Adam
from ._fused_step import shards_of_model
from ._settings import refuse

_DTYPES = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
_ENGINES_LARGEST = torch.finfo(torch.float16).max / 2  # to which it scales an fp16 moment

_saves_remainders = ContextVar("saves_remainders", default=False)
_shards: Any = WeakIdKeyDictionary()  # this rank's view of each parameter that it updates


# ---- The config


def _is_asked(config: Any) -> bool:
    """Offloading sets the same switch for an optimizer of its own."""
    return bool(config.use_precision_aware_optimizer and not config.optimizer_cpu_offload)


def _check_dtypes(config: Any) -> None:
    for name in _DTYPES:
        if (dtype := getattr(config, name)) in ("fp8", torch.uint8):
            refuse("Turbofan's Adam", name, dtype, f"set {name}=torch.bfloat16 in the optimizer's config")


def is_ours(config: Any, model_chunks: Any) -> bool:
    """Transformer Engine's Adam stays for Megatron's FSDP, and to write that library's FP8 parameters."""
    if rows.PRECISION_DEFAULTS.missing or not (_is_asked(config) and config.use_distributed_optimizer):
        return False
    if config.optimizer != "adam" or model_chunks[0].ddp_config.use_megatron_fsdp:
        return False
    if config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 and not all(
        shards.are_plain(list(chunk.parameters())) for chunk in model_chunks
    ):
        return False
    _check_dtypes(config)
    return True


def for_any_adam(config: Any) -> Any:
    """A copy under which Megatron builds a plain Adam, and still leaves the master weights to it."""
    derived = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
    shown = copy.copy(config)
    shown.__class__ = type(type(config).__name__, (type(config),), {derived: getattr(config, derived)})
    shown.use_precision_aware_optimizer = False
    return shown


def _without_the_engine(validate: Function) -> Function:
    @functools.wraps(validate)
    def wrapper(config: Any) -> None:
        if _is_asked(config) and config.optimizer == "adam":
            _check_dtypes(config)
            config = copy.copy(config)
            vars(config).update(dict.fromkeys(_DTYPES, torch.float32), use_precision_aware_optimizer=False)
        validate(config)

    return wrapper


def _keeping_remainders(finalize: Function) -> Function:
    @functools.wraps(finalize)
    def wrapper(config: Any) -> None:
        asked = config.store_param_remainders
        finalize(config)
        if _is_asked(config):
            config.store_param_remainders = asked

    return wrapper


# ---- Checkpoints


def _has_our_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, DistributedOptimizer) and isinstance(optimizer.optimizer, Adam)


def _in_adam(optimizer: Any, model_param: Tensor) -> Tensor:
    group, place = optimizer.model_param_group_index_map[model_param]
    return optimizer.optimizer.param_groups[group]["params"][place]  # type: ignore[no-any-return]


def _for_checkpoint(adam: Adam, name: str, param: Tensor) -> Tensor:
    """Loading writes into it too."""
    held = adam.held(name, param)
    if held.values is param:  # the model's own, if Adam holds the masters
        return param.to("cpu", copy=True) if adam.holds_masters else param
    dtype = held.values.dtype
    if (
        dtype == torch.float32
        or (dtype == torch.int16 and _saves_remainders.get())
        or (dtype == torch.bfloat16 and not adam.holds_masters)
    ):
        return held.values
    return State.empty(param, torch.float32).copy_(held, param).values.cpu()


def _giving_any_format(stock: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(optimizer: Any, model_param: Tensor) -> Any:
        if not _has_our_adam(optimizer):
            return stock(optimizer, model_param)
        adam, param = optimizer.optimizer, _in_adam(optimizer, model_param)
        adam.finish_loading()
        if not optimizer.config.use_precision_aware_optimizer:
            return stock(optimizer, model_param)
        moments = {name: _for_checkpoint(adam, name, param) for name in MOMENTS}
        return {"param": _for_checkpoint(adam, MASTER, param)} | moments

    return wrapper


def _as_remainders_if_they_are(master: State, loaded: Tensor, weight: Tensor) -> None:
    """Whole numbers are master weights only if they are the model's weights."""
    remainders = loaded.to(weight.device)
    if not torch.equal(remainders.to(weight.dtype), weight):
        master.copy_(State(remainders), weight)


def _check_scales(moment: Tensor) -> None:
    if moment.abs().max() == _ENGINES_LARGEST:
        raise ValueError(
            "The checkpoint has Transformer Engine's fp16 moments without their scales, as Megatron saves "
            "them under an FP8 recipe other than delayed. Load the weights alone (--no-load-optim)."
        )


def _taking_any_format(stock: Function) -> Function:
    """Remainders may arrive as floats: loading casts them, and the formats that gather store them so."""

    @functools.wraps(stock)
    def wrapper(optimizer: Any, model_param: Tensor, tensors: dict[str, Any]) -> None:
        if not _has_our_adam(optimizer):
            stock(optimizer, model_param, tensors)
            return
        adam, param = optimizer.optimizer, _in_adam(optimizer, model_param)
        loaded = {name: tensors[name] for name in MOMENTS}
        for moment in loaded.values():
            _check_scales(moment)
        if param.dtype != torch.float32 or not adam.holds_masters:  # else the model's state has it
            loaded[MASTER] = tensors["param"]
        for name, values in loaded.items():
            held = adam.held(name, param)
            if held.scales is None and held.values.dtype == values.dtype:
                held.values.copy_(values)
            else:
                held.copy_(State(values.float()), param)
        adam.after_loading.pop(param, None)
        weight, master = _shards[model_param], tensors["param"]
        if weight is not None and weight.dtype == torch.bfloat16 and (master == master.short()).all():
            remainders = master.to("cpu", torch.int16, copy=True)
            adam.after_loading[param] = lambda: _as_remainders_if_they_are(
                adam.held(MASTER, param), remainders, weight
            )

    return wrapper


def _saving_remainders(describe: Function) -> Function:
    """Loading asks for fp32, which has room for a whole master weight too."""

    @functools.wraps(describe)
    def wrapper(
        optimizer: Any, model_sharded_state_dict: Any, is_loading: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        outside = _saves_remainders.set(not is_loading)
        try:
            return describe(optimizer, model_sharded_state_dict, is_loading, *args, **kwargs)
        finally:
            _saves_remainders.reset(outside)

    return wrapper


# ---- What else expects Megatron to hold the master weights


def note_shards(optimizer: Any) -> None:
    if type(optimizer) is DistributedOptimizer:
        _shards.update({param: shard for shard, param in shards_of_model(optimizer)})


def _reloading_masters(stock: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        if _has_our_adam(optimizer):
            adam = optimizer.optimizer
            adam.after_loading.clear()
            for param in [param for param, state in adam.state.items() if MASTER in state]:
                adam.held(MASTER, param).copy_(State(param), param)

    return wrapper


def _leaving_the_models_shards(offload: Function) -> Function:
    @functools.wraps(offload)
    def wrapper(optimizer: Any) -> None:
        pairs = shards_of_model(optimizer) if _has_our_adam(optimizer) else ()
        views = [(shard, shard.data) for shard, _ in pairs if shard is not None]
        offload(optimizer)
        for shard, view in views:
            shard.data = view

    return wrapper


def _or_the_models_shard(data_of: Function) -> Function:
    @functools.wraps(data_of)
    def wrapper(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        data, is_sharded = data_of(param, *args, **kwargs)
        return _shards.get(param) if data is None else data, is_sharded

    return wrapper


def install() -> None:
    rows.SAVED_STATE.wrap(_giving_any_format)
    rows.LOADED_STATE.wrap(_taking_any_format)
    rows.SAVED_REMAINDERS.wrap(_saving_remainders)
    rows.RELOADED_MASTERS.wrap(_reloading_masters)
    rows.OFFLOADED_SHARDS.wrap(_leaving_the_models_shards)
    rows.PRECISION_CHECKS.wrap(_without_the_engine)
    rows.PRECISION_DEFAULTS.wrap(_keeping_remainders)
    rows.WEIGHTS_FOR_NORM.wrap(_or_the_models_shard)
