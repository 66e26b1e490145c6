"""What a call of the attention function does not say about the layer that makes it."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from .._compat.torch import TRACED_CODE, may_have_forward_hook, traced_arguments
from .._compat.transformers import CAPTURING_HOOK, COLLECTOR
from .._tracing import in_backward

# Their eager attention applies the sink to the output, and returns the weights from before that.
_WEIGHTS_WITHOUT_SINK = ("granite_swa", "granitemoe_swa")
# The parameters by which models take images and sound.
_MEDIA = re.compile("pixel_values|patches|input_features|input_values|audio")
_DOT = "_DOT_"  # in an attribute that stands for a Python module

_collector = None if COLLECTOR.missing else COLLECTOR.get()
_HOOK = None if CAPTURING_HOOK.missing else CAPTURING_HOOK.names[0]
_last_answers: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()


def is_recorded(layer: Module) -> bool:
    """Whether the model collects attention weights in this forward.

    It does when its config asks too, and some models keep `output_attentions` from the attention function.
    """
    if _collector is None:
        return may_have_forward_hook(layer, _HOOK) or _is_asked_by_a_caller(layer)
    # Dynamo cannot read a collector that was set outside its graph. Where there is a hook, that breaks the
    # graph in any case.
    if torch.compiler.is_dynamo_compiling() and not (
        _collector.compiling or may_have_forward_hook(layer, _HOOK)
    ):
        return _is_asked_by_a_caller(layer)
    collected = _collector.get()
    if collected is None:
        return _is_asked_by_a_caller(layer)
    return any(name.endswith("attentions") for name in collected)


def _is_asked_by_a_caller(layer: Module) -> bool:
    """Falcon and Pix2Struct collect weights without hooks, and only their own arguments say when."""
    source = type(layer).forward.__module__
    if not torch.compiler.is_dynamo_compiling():
        return _a_frame_asks(source)
    if not _may_ask(source):
        return False
    return bool(_an_inlined_frame_asks(source) or getattr(_outside, source.replace(".", _DOT)))


def _a_frame_asks(source: str) -> bool:
    return any(
        frame.f_globals.get("__name__") == source
        and "output_attentions" in frame.f_code.co_varnames
        and frame.f_locals.get("output_attentions")
        for frame in _callers()
    )


class _Outside(ModuleType):
    """The callers of a compiled graph. Dynamo guards on a module's attribute, and so asks in every call."""

    def __getattr__(self, name: str) -> bool:
        if _DOT not in name and name not in sys.modules:
            raise AttributeError(name)
        return _a_frame_asks(name.replace(_DOT, "."))


_outside = _Outside("outside")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_ask(source: str) -> bool:
    """Spares other models that guard."""
    forwards = (getattr(value, "forward", None) for value in vars(sys.modules[source]).values())
    codes = (getattr(inspect.unwrap(forward), "__code__", None) for forward in forwards if forward)
    return any(code and "output_attentions" in code.co_varnames for code in codes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _an_inlined_frame_asks(source: str) -> bool:
    return any(traced_arguments(source, "output_attentions"))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def leaves_sink_out_of_weights(layer: Module) -> bool:
    return getattr(getattr(layer, "config", None), "model_type", None) in _WEIGHTS_WITHOUT_SINK


def is_cross_attention(layer: Module, is_causal: bool) -> bool:
    """Each of these is the convention of some models."""
    return bool(
        "CrossAttention" in type(layer).__name__
        or getattr(layer, "is_cross_attention", False)
        or (getattr(layer, "is_decoder", False) and not is_causal)
    )


def may_own_markers(layer: Module, is_cross: bool) -> bool:
    """For a layer that `attends_to_text` does not vouch for: False if its callers handed down the text's."""
    if torch.compiler.is_dynamo_compiling():
        return _callers_allow_markers(is_cross, True)  # type: ignore[no-any-return]
    # A checkpoint's second forward has other callers.
    if not in_backward() or layer not in _last_answers:
        _last_answers[layer] = _callers_allow_markers(is_cross, False)
    return _last_answers[layer]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _callers_allow_markers(is_cross: bool, is_traced: bool) -> bool:
    """By the parameters of the models' methods, from the innermost one. Dynamo's inlined ones come first."""
    inlined: list[CodeType] = (is_traced and TRACED_CODE.get()()) or []
    methods = [*reversed(inlined), *(frame.f_code for frame in _callers())]
    names = (
        " ".join(m.co_varnames[: m.co_argcount]) for m in methods if "/transformers/models/" in m.co_filename
    )
    kinds = [("input_ids" in text, bool(_MEDIA.search(text))) for text in names]
    kinds = [kind for kind in kinds if any(kind)]
    if is_cross:
        return not any(takes_media for _, takes_media in kinds)
    return not any(takes_text for takes_text, _ in kinds) or kinds[0] == (True, False)


def attends_to_text(layer: Module, is_causal: bool) -> bool:
    """False for a layer of transformers' own whose keys are images, sound or another model's states.

    Models hand the text's `cu_seq_lens_*` and `seq_idx` to those too, and a count of tokens can agree by
    chance. A layer from elsewhere may pass markers of its own, so it is taken at its word.
    """
    config = getattr(layer, "config", None)
    is_cross = is_cross_attention(layer, is_causal)
    has_tokens = hasattr(config, "vocab_size") and not (
        is_cross and getattr(config, "add_cross_attention", False)
    )
    return _attends_to_text(type(layer), type(config), has_tokens, is_causal, is_cross)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _attends_to_text(
    layer: type[Module], config: type, has_tokens: bool, is_causal: bool, is_cross: bool
) -> bool:
    source = layer.forward.__module__
    if not source.startswith("transformers.models."):
        return True
    # Some towers have a vocabulary of their own.
    if not has_tokens or re.search("(Vision|VisionEncoder|QFormer)Config$", config.__name__):
        return False
    family = _models_in(source)
    if is_cross:
        return all(model.input_modalities in ("text", ("text",), ["text"]) for model in family)
    if all(model.main_input_name == "input_ids" for model in family if model.config_class is config):
        return True
    # One config serves Whisper's encoder of sound and its decoder of text.
    return is_causal and not config.__name__.endswith("EncoderConfig")


@functools.cache
def _models_in(source: str) -> list[type[PreTrainedModel]]:
    classes = (value for value in vars(sys.modules[source]).values() if isinstance(value, type))
    return [model for model in classes if issubclass(model, PreTrainedModel)]
