"""Megatron's cross-entropy on our kernels, and a model's output layer fused with it."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat import Function
from .._compat import megatron_loss as rows
from .._compat.megatron import PRODUCT, may_be_sharded
from .._compat.megatron_linear import GATHERED_PARAMETERS
from ..ops import cross_entropy
from ..ops._dispatch import operator
from ..ops._loss import keywords
from ._linear import DTYPES
from ._main_grad import leave_to_the_hook, main_grad_handle
from ._plain import is_plain, is_unpatched, know

_head_loss: Callable[..., list[Tensor]] = operator("_head_loss")
_is_batch_invariant = rows.BATCH_INVARIANCE.get(lambda: True)
_is_observed = rows.OBSERVERS.get(lambda kind: True)
_PLAIN_LOSS = rows.PLAIN_LOSS.get()
_CAN_FUSE = not (rows.LOGIT_SCALE.missing or GATHERED_PARAMETERS.missing)
_wait_for = GATHERED_PARAMETERS.get()

# Megatron takes any negative label, and leaves it to the loss mask.
_IGNORED = -1


def install() -> None:
    know(LanguageModule, "compute_language_model_loss", *rows.LOGIT_SCALE.names)
    know(ColumnParallelLinear, *PRODUCT.names)
    rows.PARALLEL_LOSS.wrap(_on_our_kernels)
    rows.CHOICE_OF_LOSS.wrap(_choosing_ours)
    rows.LAUNCHERS_LOSS.wrap(_with_no_engine_to_check)
    rows.HEAD.wrap(_fusing_the_head)
    rows.MTP_HEADS.wrap(_fusing_later_tokens)


# ---- The loss alone


def _on_our_kernels(stock: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        label_smoothing: float = 0.0,
        tp_group: ProcessGroup | None = None,
        batch_invariant_tp_shards: int | None = None,
    ) -> Any:
        logits = vocab_parallel_logits
        if _is_batch_invariant() or logits.dtype not in DTYPES:
            return stock(logits, target, label_smoothing, tp_group, batch_invariant_tp_shards)
        group = parallel_state.get_tensor_model_parallel_group() if tp_group is None else tp_group
        if label_smoothing:  # Megatron spreads it over the wrong classes only, and torch over all
            classes = logits.shape[-1] * group.size()
            label_smoothing *= classes / (classes - 1)
        options: dict[str, Any] = {"ignore_index": _IGNORED, "label_smoothing": label_smoothing}
        return cross_entropy(logits, target.clamp(min=_IGNORED), reduction="none", group=group, **options)

    return wrapper


def _choosing_ours(select: Function) -> Function:
    """Its unfused choice calls the function above."""

    @functools.wraps(select)
    def wrapper(
        cross_entropy_loss_fusion: bool = False,
        cross_entropy_fusion_impl: str = "native",
        cuda_graph_impl: str | None = None,
    ) -> Any:
        is_others = cross_entropy_loss_fusion and cross_entropy_fusion_impl not in ("native", "te")
        return select(is_others, cross_entropy_fusion_impl, cuda_graph_impl)

    return wrapper


def _with_no_engine_to_check(validate: Function) -> Function:
    @functools.wraps(validate)
    def wrapper(args: Namespace, *rest: Any, **kwargs: Any) -> Any:
        asked = args.cross_entropy_fusion_impl
        args.cross_entropy_fusion_impl = "native" if asked == "te" else asked
        validated = validate(args, *rest, **kwargs)
        args.cross_entropy_fusion_impl = asked
        return validated

    return wrapper


# ---- With the output layer


def _can_fuse(model: Any, logits_name: str) -> bool:
    """Whether the logits would come from Megatron's own layer and go to its own loss, seen by nothing."""
    layer = getattr(model, "output_layer", None)
    if not (_CAN_FUSE and layer is not None and is_plain(layer, ColumnParallelLinear)):
        return False
    config, is_tied = model.config, model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if is_tied else layer.weight
    return (
        is_unpatched(model, LanguageModule)
        and model.vocab_parallel_cross_entropy is _PLAIN_LOSS
        and type(weight) is torch.nn.Parameter
        and weight.dtype in DTYPES
        and layer.bias is None
        and layer.output_dtype in (None, weight.dtype)
        and layer.gtp_remat_size == 1
        and not (may_be_sharded(weight) or layer.disable_grad_reduce or config.defer_embedding_wgrad_compute)
        and not (_is_batch_invariant() or _is_observed(logits_name) or config.config_logger_dir)
    )


def _token_losses(
    model: Any, hidden: Tensor, weight: Tensor | None, labels: Tensor, return_argmax: bool = False
) -> Any:
    """As compute_language_model_loss: hidden is [s, b, h], labels and losses [b, s], the argmax [s, b]."""
    layer, config = model.output_layer, model.config
    _wait_for(layer.parameters())
    weight = layer.weight if weight is None else weight
    if layer.sequence_parallel:
        # The operator sums the ranks' gradients itself, beside the weight's product.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=layer.tp_group
        )
    handle = None
    if layer.gradient_accumulation_fusion and torch.compiler.is_compiling():
        leave_to_the_hook(weight)
    elif layer.gradient_accumulation_fusion:
        handle = main_grad_handle(weight)
    scale = config.mup_output_mult if config.use_mup else 1.0
    losses, *argmax = _head_loss(
        *(hidden, weight, labels.clamp(min=_IGNORED).t()),
        reduction="none",
        returns_argmax=return_argmax,
        main_grad_handle=handle,
        **keywords(layer.tp_group, logit_scale=scale, ignore_index=_IGNORED),
    )
    losses = losses.t().contiguous()
    return (losses, *argmax) if return_argmax else losses


def _fusing_the_head(postprocess: Function) -> Function:
    _, *names = inspect.signature(postprocess).parameters

    @functools.wraps(postprocess)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        def process(hidden_states: Tensor, output_weight: Tensor | None, labels: Tensor, **_: Any) -> Any:
            return _token_losses(model, hidden_states, output_weight, labels)

        call = dict(zip(names, args, strict=False)) | kwargs
        others = ("output_processor", "inference_context", "inference_params")
        is_for_loss = call.get("labels") is not None and all(call.get(name) is None for name in others)
        if is_for_loss and _can_fuse(model, "output_logits"):
            gathers = call.get("runtime_gather_output")
            gathers = model.output_layer.gather_output if gathers is None else gathers
            if not gathers or model.tp_group.size() == 1:
                kwargs["output_processor"] = process
        return postprocess(model, *args, **kwargs)

    return wrapper


class _PostponedLayer:
    """Stands for the output layer, and hands its operands on to the loss in place of logits."""

    def __init__(self, weight: Tensor | None) -> None:
        self.weight = weight

    def __call__(self, hidden: Tensor, weight: Tensor | None, **_: Any) -> tuple[object, None]:
        return (hidden, weight), None


def _fusing_later_tokens(process: Function) -> Function:
    @functools.wraps(process)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        model: Any = getattr(kwargs.get("compute_language_model_loss"), "__self__", None)

        def loss(labels: Tensor, operands: tuple[Tensor, Tensor | None], return_argmax: bool = False) -> Any:
            return _token_losses(model, *operands, labels, return_argmax)

        # Distillation reads the logits.
        if _can_fuse(model, "mtp_logits") and not model.config.mtp_kl_loss_weight:
            layer = _PostponedLayer(model.output_layer.weight)
            kwargs |= {"output_layer": layer, "compute_language_model_loss": loss, "scale_logits_fn": None}
        return process(*args, **kwargs)

    return wrapper
