"""Small random transformers models, batches for them, and the comparison with eager attention."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

import turbofan.hf
from tests.support.watcher import Recorder as Recorder

turbofan.hf.register()

VOCABULARY, TOKENS, WINDOW = 53, 23, 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT2 = SIZES | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
# An encoder-decoder in BART's style.
BOTH_STACKS = {"vocab_size": VOCABULARY, "d_model": 32, "init_std": 0.2, "dropout": 0.0} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
# name: (the suffix of its AutoModel class, its config)
MODELS = {
    "llama": ("ForCausalLM", GROUPED),
    "qwen3": ("ForCausalLM", GROUPED),
    "gemma2": (
        "ForCausalLM",
        GROUPED | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    ),
    "gpt_oss": (
        "ForCausalLM",
        GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "mistral": ("ForCausalLM", GROUPED | {"sliding_window": WINDOW}),
    "llama4_text": (
        "ForCausalLM",
        GROUPED | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 48},
    ),
    "granite_swa": ("ForCausalLM", GROUPED | {"sliding_window": WINDOW}),
    "gpt2": ("ForCausalLM", GPT2),
    "gpt_bigcode": ("ForCausalLM", GPT2),
    "falcon": ("ForCausalLM", SIZES),
    "nemotron": ("ForCausalLM", GROUPED),
    "persimmon": ("ForCausalLM", SIZES),
    "stablelm": ("ForCausalLM", SIZES | {"num_key_value_heads": 2}),
    "bloom": ("ForCausalLM", {name: size for name, size in SIZES.items() if name != "intermediate_size"}),
    "bert": ("ForMaskedLM", SIZES | NO_DROPOUT),
    "modernbert": (
        "ForMaskedLM",
        SIZES | {"local_attention": 2 * WINDOW, "cls_token_id": None, "sep_token_id": None},
    ),
    "bart": ("ForSeq2SeqLM", BOTH_STACKS),
    "whisper": (
        "ForSpeechSeq2Seq",
        BOTH_STACKS | {"num_mel_bins": 4, "max_source_positions": TOKENS, "pad_token_id": 0},
    ),
    "llava": (
        "ForImageTextToText",
        {"image_token_index": 0, "vision_feature_layer": -1}
        | {"text_config": GROUPED | {"model_type": "llama"}}
        | {"vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}},
    ),
    "t5": (
        "ForSeq2SeqLM",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}


def build(name, implementation, **changes):
    """The same weights for each implementation, with no norm or sink left at its initial value."""
    task, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings | changes))
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{task}").from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def ours_and_eager(name, device, **changes):
    ours = build(name, "turbofan", **changes).to(device)
    assert turbofan.hf.replace_norms(ours) == {}
    return ours, build(name, "eager", **changes).to(device)


def batch(padding, device, tokens=TOKENS):
    """Three rows, of which the first is whole."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, VOCABULARY, (3, tokens), generator=generator)
    if padding == "none":
        return {"input_ids": ids.to(device)}
    on_the_right = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 6], [2]])
    real = {
        "ones": torch.ones_like(on_the_right),
        "right": on_the_right,
        "left": on_the_right.flip(1),
        "holes": on_the_right & (torch.arange(tokens) % 4 != 2),
    }[padding]
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device)}


def logits_and_gradients(model, inputs, counted=None):
    """The loss weighs each logit of the `counted` tokens at random. The other logits are zeroed."""
    model.zero_grad()
    logits = model(**inputs).logits
    logits = logits if counted is None else logits * counted[..., None]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    (logits * weights.to(logits)).sum().backward()
    named = getattr(model, "_orig_mod", model).named_parameters()
    return {"logits": logits.detach()} | {name: parameter.grad for name, parameter in named}


def assert_same(actual, expected):
    """For fp32. A gradient that is zero but for rounding, such as that of k's bias, sets no scale."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(t.abs().max().item() for t in expected.values() if t is not None)
    for name, wanted in expected.items():
        if wanted is None:
            assert actual[name] is None, name
        else:
            allowed = 1e-4 * max(wanted.abs().max().item(), floor)
            torch.testing.assert_close(actual[name], wanted, rtol=0, atol=allowed, msg=f"{name}: {{}}".format)


def assert_as_accurate(ours, eager, run):
    """In bf16, where the fused GPU kernels run: no more than twice eager attention's error against fp32."""
    exact = run(eager)
    actual, unfused = (run(copy.deepcopy(model).bfloat16()) for model in (ours, eager))
    # Gradients count together, since the error of a few elements is a matter of luck.
    gradients = [name for name, t in exact.items() if name != "logits" and t is not None]
    for names in filter(None, (["logits"], gradients)):
        wanted, *rounded = (
            torch.cat([r[name].flatten() for name in names]) for r in (exact, actual, unfused)
        )
        error, eager_error = ((t - wanted).norm() / wanted.norm() for t in rounded)
        assert error <= 2 * eager_error + 2**-7, names[0]


@contextlib.contextmanager
def attention_calls():
    """Collects the options of each attention call that are not off, and whether it was a varlen one."""
    calls = []

    def noted(function, *args, **options):
        given = {name for name, value in options.items() if torch.is_tensor(value) or value}
        calls.append(given - {"softmax_scale"} | ({"varlen"} if "varlen" in function.__name__ else set()))
        return function(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_qkvpacked_func"):
            patch.setattr(turbofan.ops, name, functools.partial(noted, getattr(turbofan.ops, name)))
        yield calls


@functools.cache
def pretrained_folder(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except LocalEntryNotFoundError as error:
        if getattr(error.__cause__, "response", None) is not None:
            raise  # the hub answered
        pytest.skip(f"{name} is not cached, and the Hugging Face hub cannot be reached")
