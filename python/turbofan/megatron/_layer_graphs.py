"""`cuda_graph_impl="local"` in a model of our layers: what Megatron's CudaGraphManager captures, and when.

A region is a layer, or of a layer that waits for the host, its attention or its router. Only a training call
that is like the captured one is replayed. Any other runs eagerly, which gives the same result.

A slot has the graphs of one microbatch in flight, in a pool of its own. A pool's graphs must be replayed in
the order of their capture, which a pass keeps whatever the pipeline's schedule does between passes.
"""

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.cuda_graphs import CudaGraphManager
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor
from torch.nn import Module

from .._compat import Function, look_up
from .._compat import megatron_graphs as rows
from .._compat.megatron import ENGINES_PROVIDER, FORWARD_PASSES, HYBRID_PASSES, LAYER_HALVES
from .._tracing import in_backward
from ..ops._linear.amax_history import AmaxHistory
from . import _kept_weights
from ._attention import TurboLocalAttention
from ._install import InstalledProvider
from ._linear import FusableLinear
from ._mask import is_causal, read_mask
from ._moe import FusedMoELayer
from ._plain import is_unhooked
from ._rng import generator_in_use, keeping_generators

_record = rows.CAPTURED_YET.get()
_PLAN = "turbofan_graph_slots"
_to_be_captured: "WeakSet[Module]" = WeakSet()


class _Slot:
    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        # By region, and by which of a pass's calls of it. Each has one runner.
        self.managers: dict[tuple[_Region, int], Any] = {}

    def is_free(self) -> bool:
        return all(one.cudagraph_runners[0].status.name == "FWD_READY" for one in self.managers.values())

    def is_deleted(self) -> bool:
        """By Megatron's `delete_cuda_graphs`, after which its pool takes no capture."""
        return not all(one.cudagraph_runners[0].fwd_graph_recorded for one in self.managers.values())


class _Pass:
    def __init__(self, slot: _Slot | None) -> None:
        self.slot = slot  # None from the first eager call on, since a graph may expect the last one's output
        self.calls: Counter[_Region] = Counter()
        self.aliases: dict[int, tuple[object, object]] = {}  # by identity: an argument, and its alias

    def own(self, value: Any) -> Any:
        """Megatron gives one buffer to all uses of a tensor, even by two slots or two fields of a pack."""
        if getattr(value, "requires_grad", False):
            return value
        if id(value) not in self.aliases:
            self.aliases[id(value)] = value, _alias_of(value)
        return self.aliases[id(value)][1]


def _alias_of(value: Any) -> Any:
    if isinstance(value, PackedSeqParams):
        pack = copy.copy(value)
        vars(pack).update({name: _alias_of(field) for name, field in vars(value).items()})
        return pack
    return value.detach() if isinstance(value, Tensor) else value


_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)


class _Region:
    """Takes the place of a method of `owner`, which is `layer` or lies in it."""

    def __init__(self, layer: Module, owner: Module, name: str) -> None:
        self.layer: Any = layer
        self.method: Function = getattr(owner, name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        now = None if torch.compiler.is_compiling() else _pass.get()
        if now is None or now.slot is None or not self._trains(*args, *kwargs.values()):
            return self.method(*args, **kwargs)
        slot, key = now.slot, (self, now.calls[self])
        now.calls[self] += 1
        manager: Any = slot.managers.get(key)
        call = self._call_for(manager, now, args, kwargs)
        if isinstance(call, str):
            _warn_of_eager_run(call)
            now.slot = None
            return self.method(*args, **kwargs)

        if _record.cudagraph_created:
            _kept_weights.renew_pinned(self.layer)
        else:
            manager = manager or self._new_manager()
            _to_be_captured.add(self.layer)
        manager.reuse_cudagraphs = not _record.cudagraph_created  # which would compare the arguments again
        results = manager(self.layer, *call)
        manager.cudagraph_runners[0].mempool, slot.managers[key] = slot.pool, manager
        first, *others = results if isinstance(results, tuple) else (results,)
        if self.layer.config.deallocate_pipeline_outputs and getattr(self.layer, "is_last_layer", True):
            # The schedule empties this tensor once it is sent, so it must not be the graph's own.
            first = make_viewless_tensor(first.view_as(first), requires_grad=True, keep_graph=True)
        return (first, *others) if others else first

    def _trains(self, *values: Any) -> bool:
        has_backward = any(isinstance(value, Tensor) and value.requires_grad for value in values)
        return has_backward and self.layer.training and torch.is_grad_enabled() and not in_backward()

    def _new_manager(self) -> Any:
        config = self.layer.config
        manager = CudaGraphManager(
            config,
            pg_collection=getattr(self.layer, "pg_collection", None),
            num_warmup_steps=max(config.cuda_graph_warmup_steps, 1),
        )
        generator, device = generator_in_use(config), next(self.layer.parameters()).device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def as_in_its_pass(*args: Any, **kwargs: Any) -> Any:
            """It is captured after the step, outside the model's forward."""
            if _pass.get() is not None:
                return self.method(*args, **kwargs)
            with generator(), torch.autocast(device, *autocast, cache_enabled=False):
                return self.method(*args, **kwargs)

        manager.func = as_in_its_pass
        return manager

    def _call_for(
        self, manager: Any, now: _Pass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | str:
        """The arguments for the graph, or why the call must run eagerly."""
        runner = None if manager is None else manager.cudagraph_runners[0]
        if not is_unhooked(self.layer):
            return "it has a hook, which no replay would call"
        if _record.cudagraph_created and (runner is None or runner.bwd_graph is None):
            return "the first step had no such call"
        if runner is None and not all(hasattr(p, "main_grad") for p in _trained_in(self.layer)):
            return "its parameters have no main_grad to which a replay could add"
        kwargs = {name: value for name, value in kwargs.items() if value is not None}  # fewer to compare
        choices = [kwargs]
        if _needs_no_mask(self.layer, args[0] if args else kwargs["hidden_states"], kwargs):
            choices.insert(0, {name: value for name, value in kwargs.items() if name != "attention_mask"})
        for choice in choices:
            if runner is None or not runner.get_mismatch_errors(args, choice):
                return tuple(map(now.own, args)), {name: now.own(value) for name, value in choice.items()}
        return "its arguments are unlike those that were captured"


def _trained_in(layer: Module) -> Iterator[Tensor]:
    return (parameter for parameter in layer.parameters() if parameter.requires_grad)


def _warn_of_eager_run(reason: str) -> None:
    warnings.warn(f"A layer runs without its CUDA graph, since {reason}.", stacklevel=1)


def _needs_no_mask(layer: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
    """A graph cannot read a mask, so it would copy and apply even the plain causal one in each replay."""
    mask, attention = kwargs.get("attention_mask"), getattr(layer, "self_attention", None)
    core = getattr(attention, "core_attention", None)
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return False
    if not isinstance(core, TurboLocalAttention) or not is_causal(attention.attn_mask_type):  # type: ignore[union-attr]
        return isinstance(attention, IdentityOp)
    ranks, config = core.context_group, layer.config
    sq = len(x) * (layer.tp_group.size() if config.sequence_parallel else 1)
    shape = x.shape[1], mask.shape[1], sq, sq * (1 if ranks is None else ranks.size)
    return read_mask(core, mask, shape, ranks).causal


# ---- Which regions a model has


def _place_regions(layer: Any) -> None:
    """Where the scope names the attention, the MLP comes along if it can, and unless it is recomputed."""
    scope, mlp = {name.name for name in layer.config.cuda_graph_modules}, layer.mlp
    is_ours = isinstance(mlp, FusedMoELayer)
    wants_attention = (not scope or "attn" in scope) and not isinstance(layer.self_attention, IdentityOp)
    wants_mlp = not scope or ("moe" if layer.is_moe_layer else "mlp") in scope
    wants_mlp = wants_mlp and not isinstance(mlp, IdentityOp)
    is_recomputed = layer.recompute_mlp or (is_ours and mlp.moe_layer_recompute)
    never_waits = not layer.is_moe_layer or (is_ours and mlp.never_waits())
    # Megatron's own cut of such a layer lies inside its dispatcher, which runs eagerly here if at all.
    if hasattr(layer, "use_partial_cudagraphs"):
        layer.use_partial_cudagraphs = False
    if hasattr(dispatcher := getattr(mlp, "token_dispatcher", None), "cuda_dtoh_point"):
        dispatcher.cuda_dtoh_point = "before_permutation_1"  # type: ignore[union-attr]
    if never_waits and (wants_mlp or (wants_attention and not is_recomputed)):
        _Region(layer, layer, "forward")
        return
    if wants_attention:
        _Region(layer, layer, LAYER_HALVES.names[0])
    if is_ours and (wants_mlp or scope & {"moe_router", "moe_preprocess"}):
        _Region(layer, mlp, "route_and_share")


def _only_for_inference(stock: Function, *args: Any, **kwargs: Any) -> bool:
    return kwargs.get("inference_context") is not None and bool(stock(*args, **kwargs))


def _is_installed() -> bool:
    """Then `cuda_graph_impl="transformer_engine"` has come here, whoever's the layers are."""
    return look_up(ENGINES_PROVIDER.targets[0]) is InstalledProvider


def _plan(model: Module) -> list[_Slot] | None:
    """The model's slots, or None if it is left to Megatron."""
    modules = list(model.modules())
    is_ours = any(isinstance(module, FusableLinear | TurboLocalAttention) for module in modules)
    if not (is_ours or _is_installed()):
        return None
    rows.GRAPHED_CALLS.require()
    LAYER_HALVES.require()
    chooser = rows.GRAPHED_CALLS.names[0]
    for layer in modules:
        if chooser in vars(layer) or not hasattr(layer, chooser) or not hasattr(layer, "layer_number"):
            continue
        vars(layer)[chooser] = functools.partial(_only_for_inference, rows.GRAPHED_CALLS.of(layer))
        if isinstance(layer, TransformerLayer):
            _place_regions(layer)
        elif hasattr(layer, "cudagraph_manager"):  # such as Mamba's
            _Region(layer, layer, "forward")
    return []


def _free_slot(slots: list[_Slot]) -> _Slot | None:
    slots[:] = [slot for slot in slots if not slot.is_deleted()]
    slot = next(filter(_Slot.is_free, slots), None)
    if slot is None and _record.cudagraph_created:
        _warn_of_eager_run("the first step had fewer microbatches in flight")
    elif slot is None:
        slots.append(slot := _Slot())
    return slot


def _in_a_slot(forward: Function) -> Function:
    @functools.wraps(forward)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            model.config.cuda_graph_impl != "local"
            or torch.compiler.is_compiling()
            or _pass.get() is not None
        ):
            return forward(model, *args, **kwargs)
        if _PLAN not in vars(model):
            vars(model)[_PLAN] = _plan(model)
        slots = vars(model)[_PLAN]
        trains = slots is not None and model.training and torch.is_grad_enabled() and not in_backward()
        outside = _pass.set(_Pass(_free_slot(slots) if trains else None))
        try:
            return forward(model, *args, **kwargs)
        finally:
            _pass.reset(outside)

    return wrapper


# ---- Capture and replay


@contextmanager
def _keeping_logs() -> Iterator[None]:
    """Megatron itself puts back the layers' buffers and gradients."""
    modules = [module for layer in _to_be_captured for module in layer.modules()]
    logs = [m.amax_log for m in modules if isinstance(m, AmaxHistory) and m.amax_log is not None]
    logs += [entry.values for entry in moe_utils.get_moe_metrics_tracker().metrics.values()]
    before = [log.clone() for log in logs]
    yield
    for log, values in zip(logs, before, strict=True):
        log.copy_(values)


def _leaving_no_trace(create: Function) -> Function:
    @functools.wraps(create)
    def wrapper() -> Any:
        if not _to_be_captured:
            return create()
        with ExitStack() as undo, keeping_generators(), _keeping_logs(), _kept_weights.pinning():
            undo.callback(_to_be_captured.clear)
            # Megatron sees what a backward needs only if the forward saves it in Python.
            rows.RELEASED_BUFFERS.replace(lambda tensor, inplace=True: tensor, undo)
            return create()

    return wrapper


def _leaving_the_marks(backward: Function) -> Function:
    """A replay returns no gradient, so it needs none."""

    @functools.wraps(backward)
    def wrapper(ctx: Any, *grads: Any) -> Any:
        unmarked = [
            p for p in ctx.runner.params_to_backprop if not getattr(p, "grad_added_to_main_grad", True)
        ]
        results = backward(ctx, *grads)
        for parameter in unmarked:
            parameter.grad_added_to_main_grad = False
        return results

    return wrapper


def graph_our_layers() -> None:
    if not rows.GRAPHED_CALLS.applies:
        return
    for row in (FORWARD_PASSES, HYBRID_PASSES):
        row.wrap(_in_a_slot)
    rows.GRAPH_CREATION.wrap(lambda create: staticmethod(_leaving_no_trace(create)))
    rows.REPLAYED_MARKS.wrap(lambda backward: staticmethod(_leaving_the_marks(backward)))
