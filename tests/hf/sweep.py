"""Accelerates each of transformers' causal language models at a tiny size, and compares it with eager.

python -m tests.hf.sweep [MODEL_TYPE ...]
"""

import collections
import copy
import dataclasses
import re
import sys
import traceback
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import turbofan
from tests.hf.models import VOCABULARY, WINDOW, Recorder, assert_same, batch

SIZED_FOR = "5.27."  # a later release can have models that need more
# A setting that has one of these names gets that value.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size "
    "adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size out_hidden_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size",
    24: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "q_lora_rank kv_lora_rank o_lora_rank mamba_d_head mamba_head_dim",
    8: "head_dim global_head_dim kv_channels d_head qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size laurel_rank swa_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads linear_num_value_heads linear_num_heads rotary_dim index_topk swa_num_attention_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads "
    "num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads index_n_heads o_groups "
    "swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups depth",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    WINDOW: "sliding_window attention_chunk_size attention_window_size",
    64: "max_position_embeddings n_positions",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True}
# What single models need beyond that.
BYTES = {"hidden_size_global": 32}
INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "budget", "compress_ratio")}
INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 8}
CODEBOOKS = {"num_codebooks": 1, "audio_channels": 1}
LATENT_WINDOWS = {f"swa_{name}": TINY[name] for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim")}
LATENT_WINDOWS |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_v_head_dim": 8}
LATENT_WINDOWS |= {"swa_head_dim": 16, "head_dim": 16, "shared_experts_intermediate_size": 24}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 31, "encoder_config": BYTES, "decoder_config": BYTES},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": LATENT_WINDOWS,
    "dots3_note_text": LATENT_WINDOWS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "git": {"vision_config": {"image_size": 8, "patch_size": 4}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 16},
    "musicgen": CODEBOOKS,
    "musicgen_melody": CODEBOOKS,
    "qwen4_exp": INDEXER,
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 23},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
# These are no models by themselves, or need another package.
SKIPPED = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is the rest",
    "gemma4_assistant": "it drafts from another model's states, and has no loss",
    "gemma4_unified_assistant": "it drafts from another model's states, and has no loss",
}


class Unbuildable(Exception):
    """The model does not run at this size even without Turbofan."""


def _shrunk(config, changes):
    """The arguments of a small config of that class, with one layer of each type that the default has."""
    defaults = {field.name: getattr(config, field.name, None) for field in _fields(config)}
    settings = {}
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value, changes.get(name, {})))
        elif name in TINY and not isinstance(value, list | tuple):
            settings[name] = TINY[name]
        elif re.search("dropout|drop$|jitter|noise", name) and isinstance(value, float):
            settings[name] = 0.0
        elif name in ("bos_token_id", "eos_token_id") and value is not None:
            settings[name] = 1
        elif name.endswith("layer_types") and value:
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[0], kinds[-1]]
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = TINY["num_attention_heads"]
    settings |= {name: value for name, value in changes.items() if name not in config.sub_configs}
    return {name: value for name, value in settings.items() if value is not ...}


def _fields(config):
    class_fields = dataclasses.fields(config)
    varying = getattr(config, "per_layer_attributes", None) or ()
    return [field for field in class_fields if field.name not in varying]


def tiny(model_type, **changes):
    """With eager attention and experts, and no norm or bias left at its initial value."""
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    default = transformers.AutoConfig.for_model(model_type)
    if not isinstance(default, kind.config_class):
        default = kind.config_class()
    config = type(default)(**_shrunk(default, CHANGES.get(model_type, {}) | changes))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        size = sum(p.numel() for p in kind._from_config(copy.deepcopy(config), **options).parameters())
    if size > 2e7:
        raise Unbuildable(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.train()


def labelled(padding, device="cpu", rows=1):
    """`rows` repeats the batch: with many tokens, linear layers that share an input become one product."""
    inputs = {name: t.repeat(rows, 1) for name, t in batch(padding, device).items()}
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return inputs | {"labels": inputs["input_ids"].where(real.bool() & real.roll(1, 1).bool(), -100)}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**inputs).loss
    loss.backward()
    named = getattr(model, "_orig_mod", model).named_parameters()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in named}


def assert_same_step(actual, expected):
    """The loss is apart, since it would set the scale for small gradients."""
    actual, expected = dict(actual), dict(expected)
    torch.testing.assert_close(actual.pop("loss"), expected.pop("loss"), rtol=1e-5, atol=1e-6)
    assert_same(actual, expected)


def check(model_type):
    """Returns the report, and our operators that ran."""
    padding = "left" if model_type == "kolibri1_1" else "right"  # its indexer takes no other
    batches = [labelled(padding) | {"use_cache": False}, labelled("none", rows=4) | {"use_cache": False}]
    for inputs in batches:
        if model_type.startswith("musicgen"):
            inputs["labels"] = inputs["labels"][..., None]
        if model_type == "moshi":  # in 5.17, its eager attention is not causal without a mask
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        if model_type == "git":  # its loss skips the image's tokens
            inputs["pixel_values"] = torch.randn(len(inputs["labels"]), 3, 8, 8)
    try:
        model = tiny(model_type)
        expected = [loss_and_gradients(model, inputs) for inputs in batches]
        assert all(t is None or t.isfinite().all() for step in expected for t in step.values()), "not finite"
    except Exception as error:
        raise Unbuildable(f"{type(error).__name__}: {error}") from error
    report = turbofan.accelerate(model)
    assert_same_step(loss_and_gradients(model, batches[0]), expected[0])
    with Recorder() as recorder:
        assert_same_step(loss_and_gradients(model, batches[1]), expected[1])
    return report, recorder.ours


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = collections.Counter()
    for model_type in model_types:
        if model_type in SKIPPED:
            counts["skipped"] += 1
            print(f"{model_type}: skipped: {SKIPPED[model_type]}")
            continue
        try:
            report, _ = check(model_type)
        except Unbuildable as error:
            counts["unbuildable"] += 1
            print(f"{model_type}: UNBUILDABLE: {' '.join(str(error).split())[:200]}")
        except Exception:
            counts["failed"] += 1
            print(f"{model_type}: FAILED\n{traceback.format_exc(-4)}")
        else:
            counts.update(["same", *report.replaced])
            print(f"{model_type}: {', '.join(report.replaced)}")
            for part, kind, reason in dict.fromkeys((e.part, e.kind, e.reason) for e in report.entries):
                if reason is not None:
                    print(f"    {part} left in {kind}: {reason}")
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return bool(counts["failed"] or counts["unbuildable"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
