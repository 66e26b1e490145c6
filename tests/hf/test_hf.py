"""Whole transformers models against their eager attention."""

import functools
import inspect
import itertools
import types

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import turbofan
from tests.hf.models import (
    TOKENS,
    VOCABULARY,
    Recorder,
    assert_as_accurate,
    assert_same,
    attention_calls,
    batch,
    build,
    logits_and_gradients,
    ours_and_eager,
    pretrained_folder,
)

DECODERS = ["llama", "qwen3", "gemma2", "gpt_oss"]
DOCUMENTS = [[7, 1, 15], [TOKENS], [12, 11]]  # lengths, for each row


def sees_a_key(name, inputs):
    """Eager attention gives a query that sees none the mean of all values, the future's included."""
    return None if name in ("bert", "modernbert") else inputs.get("attention_mask")


def packed_batch(device):
    positions = [torch.cat([torch.arange(length) for length in row]) for row in DOCUMENTS]
    return batch("none", device) | {"position_ids": torch.stack(positions).to(device)}


class EachDocumentAlone:
    """The reference for `packed_batch`. Eager attention mixes documents in gpt-oss, or with a cache."""

    def __init__(self, model):
        self.model, self.zero_grad, self.named_parameters = model, model.zero_grad, model.named_parameters

    def __call__(self, input_ids):
        documents = input_ids.flatten().split(list(itertools.chain(*DOCUMENTS)))
        logits = torch.cat([self.model(ids[None]).logits[0] for ids in documents])
        return types.SimpleNamespace(logits=logits.unflatten(0, input_ids.shape))


@pytest.mark.parametrize("padding", ["none", "ones", "left", "right", "holes"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_logits_and_gradients(name, padding, device):
    ours, eager = ours_and_eager(name, device)
    inputs = batch(padding, device)
    run = functools.partial(logits_and_gradients, inputs=inputs, counted=sees_a_key(name, inputs))
    with attention_calls() as calls:
        assert_same(run(ours), run(eager))
    assert len(calls) == 2
    assert_as_accurate(ours, eager, run)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("modernbert", id="two-sided window"),
        pytest.param("t5", id="position bias and cross attention"),
        pytest.param("llama4_text", id="chunks"),
        pytest.param("bloom", id="its own attention"),
    ],
)
def test_other_kinds_of_attention(name, padding, device):
    ours, eager = build(name, "turbofan").to(device), build(name, "eager").to(device)
    inputs = batch(padding, device)
    counted = inputs.get("attention_mask")
    if name == "t5":
        inputs["decoder_input_ids"], counted = inputs["input_ids"][:, :9].flip(0), None
    assert_same(logits_and_gradients(ours, inputs, counted), logits_and_gradients(eager, inputs, counted))


def test_padded_queries_get_eager_results_too(device):
    ours, eager = ours_and_eager("llama", device)
    inputs = batch("right", device)
    assert_same(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


def test_a_decoder_used_as_an_encoder(device):
    ours, eager = ours_and_eager("gemma2", device)
    inputs = batch("holes", device) | {"is_causal": False}
    run = functools.partial(logits_and_gradients, inputs=inputs, counted=inputs["attention_mask"])
    assert_same(run(ours), run(eager))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_packed_position_ids(name, use_cache, device):
    ours, eager = ours_and_eager(name, device)
    inputs = packed_batch(device)

    def run(model):
        if model.config._attn_implementation == "turbofan":
            return logits_and_gradients(model, inputs | {"use_cache": use_cache})
        return logits_and_gradients(EachDocumentAlone(model), {"input_ids": inputs["input_ids"]})

    with attention_calls() as calls, Recorder() as recorder:
        actual = run(ours)
    assert ["varlen" in call for call in calls] == [True, True]
    if name == "llama":  # the others have two masks, or experts
        assert recorder.calls.count("aten::nonzero") == 1, "the host should wait once, not in each layer"
    assert_same(actual, run(eager))
    assert_as_accurate(ours, eager, run)


@pytest.mark.parametrize("marker", ["position_ids", "flash_attn_kwargs", "seq_idx"])
@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
@torch.no_grad()
def test_a_flattened_batch_gives_each_document_alone(name, marker, device):
    if (name, marker) == ("modernbert", "position_ids"):
        name = "llama"  # positions alone do not divide an encoder's batch
    ours, eager = ours_and_eager(name, device)
    documents = [torch.randint(1, VOCABULARY, (length,)).tolist() for length in (9, 1, 13)]
    collate = DataCollatorWithFlattening(**({"return_position_ids": False} | {f"return_{marker}": True}))
    inputs = collate([{"input_ids": ids} for ids in documents])
    inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    alone = [eager(torch.tensor([ids], device=device)).logits for ids in documents]
    assert_same({"logits": ours(**inputs).logits}, {"logits": torch.cat(alone, 1)})


@pytest.mark.parametrize("kind", ["left", "right", "holes", "packed", "packed with a cache"])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bert"])
def test_no_square_mask_is_built(name, kind, device):
    inputs = packed_batch(device) if "packed" in kind else batch(kind, device)
    if name != "bert":
        inputs["use_cache"] = "cache" in kind

    def builds_one(implementation):
        model = build(name, implementation).to(device, torch.bfloat16)
        with Recorder() as recorder:
            logits_and_gradients(model, inputs)
        return any(shape.count(TOKENS) > 1 for shape in recorder.shapes)

    assert builds_one("eager")
    assert not builds_one("turbofan")


@pytest.mark.parametrize(
    ("name", "padding", "options"),
    [
        ("llama", "none", {"causal"}),
        ("llama", "ones", {"causal"}),
        ("llama", "left", {"causal", "mask"}),
        ("mistral", "ones", {"causal", "window_size"}),
        ("bert", "ones", set()),
        ("bert", "right", {"seqlens_k"}),
        ("bert", "left", {"mask"}),
    ],
)
def test_the_cheapest_options_are_chosen(name, padding, options, device):
    with attention_calls() as calls:
        build(name, "turbofan").to(device)(**batch(padding, device))
    assert calls == [options, options]


def generate(model, inputs, cache, steps=10, **options):
    result = model.eval().generate(
        **inputs,
        max_new_tokens=steps,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
        **({"disable_compile": True} | options),
    )
    return result.sequences, {"logits": torch.stack(result.logits)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "tokens"), [("ones", 3), ("left", 9)])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generation(name, padding, tokens, cache, device):
    """One prompt is shorter than the window and outgrows it; the other starts out longer."""
    ours, eager = ours_and_eager(name, device)
    inputs = batch(padding, device, tokens)
    with attention_calls() as calls:
        (text, logits), (eager_text, eager_logits) = (generate(m, inputs, cache) for m in (ours, eager))
    assert torch.equal(text, eager_text)
    assert_same(logits, eager_logits)
    assert all("causal" in call and "bias" not in call for call in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_steps_of_several_tokens(padding, cache, device):
    ours, eager = ours_and_eager("gemma2", device)
    inputs = batch(padding, device)
    real = inputs.get("attention_mask")

    @torch.no_grad()
    def run(model):
        is_static = cache == "static"
        past = (
            transformers.StaticCache(model.config, TOKENS + 8)
            if is_static
            else transformers.DynamicCache(config=model.config)
        )
        steps = [
            model(inputs["input_ids"][:, a:b], None if real is None else real[:, :b], past_key_values=past)
            for a, b in itertools.pairwise([0, 2, 4, 11, 12, TOKENS])
        ]
        logits = torch.cat([step.logits for step in steps], 1)
        return {"logits": logits if real is None else logits * real[..., None]}

    assert_same(run(ours), run(eager))
    assert_as_accurate(ours, eager, run)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_pretrained_logits_and_greedy_text(name):
    folder = pretrained_folder(name)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert not real.all()

    def run(implementation, caches):
        model = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation=implementation, dtype=torch.float32
        )
        if implementation == "turbofan":
            assert turbofan.hf.replace_norms(model) == {}
        texts = [tokenizer.batch_decode(generate(model, inputs, cache, 8)[0]) for cache in caches]
        return {"logits": model(**inputs).logits[real]}, texts

    with attention_calls() as calls:
        logits, texts = run("turbofan", ["dynamic", "static"])
    eager_logits, eager_texts = run("eager", ["dynamic"])
    assert calls
    assert_same(logits, eager_logits)
    assert texts == 2 * eager_texts


@pytest.mark.parametrize(("reentrant", "packs"), [(False, False), (True, False), (False, True)])
def test_trainer_with_checkpointing_and_frozen_norms(reentrant, packs, device, tmp_path):
    examples = [{"input_ids": list(range(1 + n, 12 + 3 * n))} for n in range(8)]

    def pad(rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}

    def train(model):
        frozen = {name: p.detach().clone() for name, p in model.named_parameters() if "norm" in name}
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            max_steps=6,
            optim="sgd",
            learning_rate=0.2,
            logging_steps=1,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True) if packs else pad
        trainer = transformers.Trainer(model, arguments, collate, examples)
        trainer.train()
        assert frozen
        assert all(torch.equal(model.get_parameter(name), before) for name, before in frozen.items())
        losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        assert losses[-1] < 0.8 * losses[0]
        return {"losses": losses} | {name: p.detach() for name, p in model.named_parameters()}

    ours, eager = ours_and_eager("qwen3", device)
    with attention_calls() as calls:
        trained = train(ours)
    assert len(calls) == 6 * 2 * 2  # steps, layers, and each forward again in the backward
    assert_same(trained, train(eager))


@pytest.mark.parametrize(("kind", "name"), [("left", "gemma2"), ("packed", "llama")])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_checkpointed_model_compiles_whole(kind, name, device, monkeypatch):
    ours, eager = ours_and_eager(name, device, num_hidden_layers=1)
    ours.gradient_checkpointing_enable()
    # The `kernels` package wraps it in an assignment to a global, which torch refuses under a checkpoint.
    attention = type(ours.model.layers[0].self_attn)
    monkeypatch.setattr(attention, "forward", inspect.unwrap(attention.forward))
    inputs = (packed_batch(device) if kind == "packed" else batch(kind, device)) | {"use_cache": False}
    shapes = set()

    def backend(graph, examples):
        for module in graph.modules():
            values = (node.meta.get("example_value") for node in module.graph.nodes)
            shapes.update(tuple(map(str, value.shape)) for value in values if torch.is_tensor(value))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    run = functools.partial(logits_and_gradients, inputs=inputs, counted=inputs.get("attention_mask"))
    assert_same(run(torch.compile(ours, backend=backend, fullgraph=True)), run(eager))
    assert max(shape.count(str(TOKENS)) for shape in shapes) == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_decoding_from_a_static_cache(device):
    """generate() does this unasked on a GPU, there with inductor and CUDA graphs."""
    ours, eager = ours_and_eager("llama", device)
    inputs = batch("left", device, 9)
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph.forward

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    text, logits = generate(ours, inputs, "static", disable_compile=False, compile_config=config)
    eager_text, eager_logits = generate(eager, inputs, "static")
    assert len(graphs) == 1
    assert torch.equal(text, eager_text)
    assert_same(logits, eager_logits)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_decoding_in_cuda_graphs():
    model = ours_and_eager("llama", "cuda", num_hidden_layers=1)[0].bfloat16()
    inputs = batch("left", "cuda", 9)
    text, _ = generate(model, inputs, "static", disable_compile=False)
    # Each token must be the best, within bf16's error, by a forward without a cache.
    real = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    with torch.no_grad():
        logits = model.float()(text, real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits[:, 8:-1]
    assert (logits.amax(-1) - logits.gather(-1, text[:, 9:, None])[..., 0]).max() < 0.1 * logits.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["padded", "packed"])
@torch.no_grad()
def test_a_captured_forward_replays_with_another_batch(kind):
    model = ours_and_eager("llama", "cuda")[0].bfloat16().eval()
    later = (packed_batch("cuda") if kind == "packed" else batch("left", "cuda")) | {"use_cache": False}
    plain = {"position_ids": torch.arange(TOKENS, device="cuda").repeat(3, 1)} | batch("ones", "cuda")
    inputs = {name: plain.get(name, False) for name in later}
    expected = model(**later).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(**inputs).logits
    for name in later.keys() - {"use_cache"}:
        inputs[name].copy_(later[name])
    graph.replay()
    assert (logits - expected).norm() < 0.02 * expected.norm()
