"""`install()` where BERT, T5 and the vision models go to Transformer Engine or Apex without a spec."""

import functools
import inspect
from typing import Any

from megatron.core.transformer import TransformerConfig
from packaging.version import Version

from .._compat import Function
from .._compat import megatron_models as rows
from ._provider import TurboLocalSpecProvider
from ._spec import check_layer_settings

# From this release on, that library's attention takes the padding of each sequence as its mask, as ours does.
_TAKES_PADDING = Version("1.10.0")


def _with_default_norm(norm: type, init: Function) -> Function:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        init(*args, **kwargs, **{name: norm for name in ("ln_pre_impl", "ln_post_impl") if name not in given})

    return wrapper


def _checking_the_settings(build: Function) -> Function:
    @functools.wraps(build)
    def wrapper(config: TransformerConfig, use_te: bool = False, *args: Any, **kwargs: Any) -> Any:
        if use_te:
            check_layer_settings("install()", config)
        return build(config, use_te, *args, **kwargs)

    return wrapper


def install(provider: Any) -> None:
    norm = provider.layer_norm()

    def new_norm(
        _: type, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, has_residual: bool = False
    ) -> Any:
        return norm(config, hidden_size, eps)

    rows.NAMED_NORM.replace(new_norm)
    rows.CLIP_NORMS.wrap(functools.partial(_with_default_norm, norm))
    rows.BERT_MASK.replace(lambda version: Version(version) <= _TAKES_PADDING)
    rows.BERT_HEAD_NORM.replace(TurboLocalSpecProvider)
    rows.T5_MASKS.replace(lambda: _TAKES_PADDING)
    rows.HETEROGENEOUS_SPEC.wrap(_checking_the_settings)
