"""The rows of `install()` in BERT, T5, the vision models and heterogeneous GPTs."""

from . import Patch
from .megatron import MEGATRON

_MODELS = "megatron.core.models"

NAMED_NORM = Patch(
    MEGATRON,
    "megatron.core.extensions.transformer_engine:TENorm.__new__",
    since=(0, 21),
    symptom="The vision models' own norms are Transformer Engine's.",
)
CLIP_NORMS = Patch(
    MEGATRON,
    f"{_MODELS}.vision.clip_vit_model:CLIPViTModel.__init__",
    since=(0, 21),
    symptom="Without Transformer Engine, CLIP's default norm is a class that does not take its arguments.",
)
BERT_MASK = Patch(
    MEGATRON,
    f"{_MODELS}.bert.bert_model:is_te_min_version",
    since=(0, 21),
    symptom="BERT makes a mask for every pair of tokens, and refuses some values of attention_backend.",
)
BERT_HEAD_NORM = Patch(
    MEGATRON,
    f"{_MODELS}.bert.bert_lm_head:LocalSpecProvider",
    since=(0, 21),
    symptom="The norm of BERT's head is Apex's, or torch's, which refuses sequence parallelism.",
)
T5_MASKS = Patch(
    MEGATRON,
    "megatron.core.datasets.t5_dataset:get_te_version",
    since=(0, 21),
    symptom="T5's data set asks for a newer Transformer Engine.",
)
HETEROGENEOUS_SPEC = Patch(
    MEGATRON,
    f"{_MODELS}.gpt.heterogeneous.heterogeneous_layer_specs:get_gpt_heterogeneous_layer_spec",
    everywhere=True,
    since=(0, 21),
    symptom="Such a spec fails to import a class before its setting is refused.",
)
