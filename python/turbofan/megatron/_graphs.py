"""Which of Megatron's CUDA graphs a run gets after `install()`.

They only schedule. So one that could not be captured, or whose replays would differ from eager steps, gives
way to a smaller one or to none. _layer_graphs.py has those of layers.
"""

import functools
import logging
import warnings
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import log_single_rank
from torch import Tensor

from .._compat import Function
from .._compat import megatron_graphs as rows
from ._flags import Flag
from ._launcher import idle_flags
from ._moe import may_wait
from ._rng import mimics_te

_NO_GPU = "Graphs need a GPU"
# A recompute inside a graph cannot put the generators back for these.
_DRAWS = (
    *("attention_dropout", "hidden_dropout", "moe_input_jitter_eps"),
    *("moe_router_force_load_balancing", "moe_router_force_biased"),
)


def has_gpu() -> bool:
    return torch.cuda.is_available()


def _tell(flag: str, note: str) -> None:
    """Also in the launcher's table."""
    if flag not in idle_flags:
        idle_flags[flag] = Flag(flag, note)
        log_single_rank(
            logging.getLogger(__name__), logging.WARNING, f"Turbofan: {flag} has no effect. {note}."
        )


# ---- The model's


def _against_one_graph(config: TransformerConfig) -> str | None:
    if config.num_moe_experts and may_wait(config):
        return "These experts make the host wait"
    if config.fp16:  # Megatron's scaler replaces its tensor
        return "A graph would keep its first loss scale"
    if config.recompute_granularity and any(getattr(config, name) for name in _DRAWS):
        return "A graph cannot recompute dropout"
    return None


def _against_layers_graphs(config: TransformerConfig) -> str | None:
    if config.dynamic_context_parallel:
        return "A graph keeps to one group of ranks"
    return "A layer that is recomputed runs eagerly" if config.recompute_granularity == "full" else None


def _names_in(scope: Any) -> list[str]:
    parts = scope.split(",") if isinstance(scope, str) else scope if isinstance(scope, list) else [scope]
    return [getattr(part, "name", part) for part in parts]


def _choose_graphs(config: TransformerConfig) -> None:
    """From settings that Megatron has brought to their newest spelling."""
    kind = config.cuda_graph_impl
    if kind == "none":
        return
    if not has_gpu():
        kind = "none"
        _tell("--cuda-graph-impl", _NO_GPU)
    elif mimics_te(None):
        kind = "none"
        _tell("--cuda-graph-impl", "A graph cannot move a generator as TURBOFAN_MIMIC_TE_RNG asks")
    elif kind == "full_iteration" and (reason := _against_one_graph(config)):
        kind = "none" if _against_layers_graphs(config) else "local"
        _tell(
            "--cuda-graph-impl full_iteration",
            reason + ", so each layer has its own graphs" * (kind != "none"),
        )
    elif kind == "local" and (reason := _against_layers_graphs(config)):
        kind = "none"
        _tell("--cuda-graph-impl", reason)
    if kind != config.cuda_graph_impl:
        _switch_to(kind, config)
    # A first step makes the optimiser's state, and gathers no parameters.
    config.cuda_graph_warmup_steps = max(config.cuda_graph_warmup_steps, 1)


def _switch_to(kind: str, config: TransformerConfig, in_inference: object = None) -> None:
    from megatron.core.transformer.cuda_graph_config import normalize_inference_cuda_graph_scope

    config.cuda_graph_impl, config.enable_cuda_graph, config.external_cuda_graph = kind, False, False
    config.inference_cuda_graph_scope = normalize_inference_cuda_graph_scope(in_inference, kind)


def _with_graphs_that_work(validate: Function) -> Function:
    """It would judge these two by Transformer Engine's graphs, and by Megatron's own layer of experts."""

    @functools.wraps(validate)
    def wrapper(config: TransformerConfig) -> None:
        kind, scope = config.cuda_graph_impl, _names_in(config.cuda_graph_scope or config.cuda_graph_modules)
        is_engines = kind == "transformer_engine" or (kind == "none" and config.external_cuda_graph)
        is_local = kind == "local" or (kind == "none" and config.enable_cuda_graph)
        is_hidden = is_engines or (is_local and any(str(name).startswith("moe") for name in scope))
        in_inference = config.inference_cuda_graph_scope if is_local else None
        if is_hidden:
            _switch_to("none", config)
        validate(config)
        if is_hidden and config.cuda_graph_impl == "none":
            _switch_to("local", config, in_inference)
        _choose_graphs(config)

    return wrapper


def _with_megatrons_tracker(initialize: Function) -> Function:
    """It has the same seeds, and is stored alike."""

    @functools.wraps(initialize)
    def wrapper(
        use_te_rng_tracker: bool = False,
        inference_rng_tracker: bool = False,
        use_cudagraphable_rng: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        is_graph_safe = use_cudagraphable_rng or (use_te_rng_tracker and has_gpu())
        initialize(False, inference_rng_tracker, is_graph_safe, *args, **kwargs)

    return wrapper


def _capturing_each_size(call: Function) -> Function:
    """Megatron keeps its graphs in the class, one for training and one for validation."""
    sizes: dict[str, int] = {}

    @functools.wraps(call)
    def wrapper(graphs: Any, *args: Any, **kwargs: Any) -> Any:
        stage = "validation" if kwargs["forward_only"] else "training"
        if graphs.cuda_graph[stage] is not None and sizes.get(stage) != kwargs["num_microbatches"]:
            graphs.reset_cuda_graph(stage)
            graphs.use_single_mempool = False  # a pool whose last graph is gone may take no other
        sizes[stage] = kwargs["num_microbatches"]
        return call(graphs, *args, **kwargs)

    return wrapper


def _capturing_the_gathers(call: Function) -> Function:
    """Under `overlap_param_gather`, hooks gather the weights unless a mark says that it has been done.

    A checkpoint or an evaluation sets the marks, and no replay clears them.
    """

    @functools.wraps(call)
    def wrapper(graphs: Any, *args: Any, **kwargs: Any) -> Any:
        model, trains = kwargs["model"], not kwargs["forward_only"]
        chunks = [
            chunk
            for chunk in (model if isinstance(model, list) else [model])
            if isinstance(chunk, DistributedDataParallel)
            and chunk.ddp_config.overlap_param_gather
            and not chunk.overlap_param_gather_with_optimizer_step
        ]
        for chunk in chunks:
            chunk.reset_param_sync_dispatch_state()
            if trains and graphs.cuda_graph["training"] is None and not chunk.remove_forward_pre_hook_handles:
                graphs.curr_iteration["training"] = 0  # the warm-up lasts until the hooks are on
        results = call(graphs, *args, **kwargs)
        for chunk in chunks if trains else ():
            chunk.reset_param_sync_dispatch_state()
        return results

    return wrapper


# ---- The optimiser's


def _against_its_graph(config: Any) -> str | None:
    if not has_gpu():
        return _NO_GPU
    if config.fp16 or config.loss_scale or config.log_num_zeros_in_grad:
        return "The step makes the host wait, to find an overflow or to count zeros"
    if config.optimizer != "adam" or config.optimizer_cpu_offload:
        return "Only Adam on the GPU is captured"
    return None


def _with_a_graph_that_works(validate: Function) -> Function:
    @functools.wraps(validate)
    def wrapper(config: Any) -> None:
        if config.optimizer_cuda_graph and (reason := _against_its_graph(config)):
            config.optimizer_cuda_graph = False
            _tell("--optimizer-cuda-graph", reason)
        validate(config)

    return wrapper


def _constants_of(step: Any) -> list[object]:
    """What a graph keeps as it was captured."""
    groups = getattr(getattr(step, "__self__", None), "param_groups", ())
    values = [group.get(name) for group in groups for name in ("lr", "weight_decay", "betas", "eps")]
    return [id(value) if isinstance(value, Tensor) else value for value in values]


def _while_its_constants_hold(call: Function) -> Function:
    @functools.wraps(call)
    def wrapper(graph: Any, *args: Any, **kwargs: Any) -> Any:
        step = graph.optimizer_step_func
        if graph.cuda_graph is None:
            graph.cuda_graph_warmup_steps = max(graph.cuda_graph_warmup_steps, 1)
            graph.constants = _constants_of(step)
        elif graph.constants != _constants_of(step):
            warnings.warn(
                "The optimiser steps without its CUDA graph, since its settings change.", stacklevel=1
            )
            return step(*args, **kwargs)
        return call(graph, *args, **kwargs)

    return wrapper


def install() -> None:
    rows.GRAPH_SETTINGS.wrap(_with_graphs_that_work)
    rows.ENGINES_TRACKER.wrap(_with_megatrons_tracker)
    rows.ITERATION_GRAPH.wrap(lambda call: _capturing_each_size(_capturing_the_gathers(call)))
    rows.OPTIMIZER_GRAPH_SETTINGS.wrap(_with_a_graph_that_works)
    rows.OPTIMIZER_GRAPH.wrap(_while_its_constants_hold)
