"""`cu_seq_lens_*` and `seq_idx` at layers whose tokens are not the ones that they count."""

import functools
import itertools

import peft
import pytest
import torch
import transformers
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from tests.hf.models import TOKENS, Recorder, assert_same, batch, build, logits_and_gradients

VIRTUAL = 4
LENGTHS = [7, 1, 15]
METHODS = {
    "prompt": peft.PromptTuningConfig,
    "prefix": peft.PrefixTuningConfig,
    "p-tuning": lambda **options: peft.PromptEncoderConfig(encoder_hidden_size=8, **options),
}


def offsets(lengths, device):
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends.clone()}


def markers(name, lengths, device):
    labels = torch.cat([torch.full((length,), n, device=device) for n, length in enumerate(lengths)])
    return offsets(lengths, device) if name == "offsets" else {"seq_idx": labels[None]}


def positions(lengths, device):
    return torch.cat([torch.arange(length, device=device) for length in lengths])[None]


def one_row(device):
    return batch("none", device)["input_ids"][:1]


def both(name, device, **changes):
    return [build(name, implementation, **changes).to(device) for implementation in ("turbofan", "eager")]


def tuned(model, method):
    torch.manual_seed(0)
    return peft.get_peft_model(model, METHODS[method](num_virtual_tokens=VIRTUAL, task_type="CAUSAL_LM"))


def assert_close(actual, expected):
    assert_same({"logits": actual}, {"logits": expected})


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("hidden", [None, 0, VIRTUAL, 3 * VIRTUAL, 20])
@pytest.mark.parametrize("method", METHODS)
def test_virtual_tokens_with_a_document_in_each_row(method, hidden, rows, device):
    """Some amounts of padding make up for the virtual tokens."""
    ours, eager = (tuned(model, method) for model in both("llama", device))
    inputs = {"input_ids": batch("none", device)["input_ids"][:rows]} | offsets([TOKENS] * rows, device)
    real = torch.ones_like(inputs["input_ids"])
    if hidden is not None:
        real[-1, TOKENS - hidden :] = 0
        inputs["attention_mask"] = real
    counted = real if method == "prefix" else pad(real, (VIRTUAL, 0), value=1)
    assert_same(logits_and_gradients(ours, inputs, counted), logits_and_gradients(eager, inputs, counted))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", METHODS)
def test_virtual_tokens_before_several_documents_are_refused(method, device):
    model = tuned(build("llama", "turbofan").to(device), method)
    with pytest.raises(ValueError, match=r"count 23 queries and 23 keys in 3 documents.* and 1 x 27\."):
        model(one_row(device), position_ids=positions(LENGTHS, device), **offsets(LENGTHS, device))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompts_offsets_stay_through_generation(cache, device):
    inputs = batch("left", device, 9) | offsets([9] * 3, device)
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 3}
    ours, eager = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
        for model in both("gemma2", device)
    )
    assert_close(torch.stack(ours), torch.stack(eager))


@pytest.mark.parametrize("lengths", [[TOKENS, TOKENS - 6, 2], [3 * TOKENS]], ids=["unpadded", "one for all"])
def test_rows_stay_apart(lengths, device):
    ours, eager = both("llama", device)
    inputs = batch("right" if len(lengths) == 3 else "none", device) | offsets(lengths, device)
    assert_same(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


@pytest.mark.parametrize(
    ("name", "shown_by"),
    [*itertools.product(["llama", "bert"], ["mask", "positions"]), ("llama", "static cache")],
)
@torch.no_grad()
def test_padding_after_the_last_document(name, shown_by, device):
    ours, eager = both(name, device)
    ids = one_row(device)
    inputs = {"input_ids": pad(ids, (0, 5)), "position_ids": pad(positions(LENGTHS, device), (0, 5))}
    if shown_by == "mask":
        inputs["attention_mask"] = (inputs["input_ids"] > 0).long()
        if name == "llama":  # only distances count
            del inputs["position_ids"]
    elif shown_by == "static cache":
        inputs = {"input_ids": ids, "past_key_values": transformers.StaticCache(ours.config, TOKENS + 5)}
    alone = torch.cat([eager(document).logits for document in ids.split(LENGTHS, 1)], 1)
    assert_close(ours(**inputs, **offsets(LENGTHS, device)).logits[:, :TOKENS], alone)


@pytest.mark.parametrize("marker", ["offsets", "seq_idx"])
@pytest.mark.parametrize("lengths", [[6, 9], [6, 4]], ids=["other counts", "as many as in the tower"])
@torch.no_grad()
def test_the_texts_markers_pass_a_vision_tower_by(lengths, marker, device):
    """An image is 5 tokens in the tower, and 4 in the text."""
    ours, eager = both("llava", device)
    samples = [pad(one_row(device)[:, : length - 4], (4, 0)) for length in lengths]
    images = torch.randn(len(lengths), 3, 8, 8, device=device)
    alone = [eager(ids, pixel_values=image[None]).logits for ids, image in zip(samples, images, strict=True)]
    packed = ours(torch.cat(samples, 1), pixel_values=images, **markers(marker, lengths, device))
    assert_close(packed.logits, torch.cat(alone, 1))


@pytest.mark.parametrize("marker", ["offsets", "seq_idx"])
@torch.no_grad()
def test_a_tower_whose_row_is_as_long_as_the_texts(marker, device):
    ours, eager = both("llava", device)
    ids, image = pad(one_row(device)[:, :1], (0, 4)), torch.randn(1, 3, 8, 8, device=device)
    packed = ours(ids, pixel_values=image, **markers(marker, [1, 4], device))
    assert_close(packed.logits[:, 1:], eager(ids[:, 1:], pixel_values=image).logits)


@pytest.mark.parametrize("marker", ["offsets", "seq_idx"])
@pytest.mark.parametrize(
    ("name", "lengths"), [("whisper", LENGTHS), *((name, [4, 5]) for name in ("whisper", "gpt2", "bert"))]
)
@torch.no_grad()
def test_documents_share_what_is_not_text(name, lengths, marker, device):
    """Each sees all of the sound, even as many keys as the offsets count, or of another model's states."""
    changes = {} if name == "whisper" else {"add_cross_attention": True, "is_decoder": True}
    models = [model if name == "whisper" else model.base_model for model in both(name, device, **changes)]

    def run(model, ids, places, **others):
        torch.manual_seed(0)
        if name == "whisper":
            sound = torch.randn(1, 4, 2 * TOKENS, device=device)
            return model(sound, decoder_input_ids=ids, decoder_position_ids=places, **others)[0]
        states = torch.randn(1, TOKENS, 32, device=device)
        return model(ids, position_ids=places, encoder_hidden_states=states, **others)[0]

    ids = one_row(device)[:, : sum(lengths)]
    alone = torch.cat([run(models[1], document, None) for document in ids.split(lengths, 1)], 1)
    assert_close(run(models[0], ids, positions(lengths, device), **markers(marker, lengths, device)), alone)


def packed_tower(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = transformers.AutoModel.from_config(
        transformers.CLIPVisionConfig(**sizes), attn_implementation="turbofan"
    )
    encoder = getattr(tower, "vision_model", tower).encoder.to(device)
    encoder.layers[0].gradient_checkpointing = True
    encoder.layers[0]._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)
    return lambda states, **given: encoder(states, **given).last_hidden_state


def packed_source(device):
    model = build("bert", "turbofan", add_cross_attention=True, is_decoder=True).to(device).base_model
    return lambda states, **given: model(
        inputs_embeds=torch.ones_like(states),
        encoder_hidden_states=states,
        position_ids=torch.zeros_like(states[..., 0]).long(),
        use_cache=False,
        attention_mask=torch.ones_like(states[..., 0]),
        **given,
    )[0]


def packed_text_beside_speech(device):
    from transformers.models.seamless_m4t_v2.modeling_seamless_m4t_v2 import SeamlessM4Tv2Encoder

    sizes = {"hidden_size": 32, "encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2}
    config = transformers.SeamlessM4Tv2Config(vocab_size=64, **sizes)
    model = SeamlessM4Tv2Encoder._from_config(config, attn_implementation="turbofan").to(device).eval()
    return lambda states, **given: model(inputs_embeds=states, **given)[0]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("make_model", "compiled"),
    [(packed_tower, False), (packed_tower, True), (packed_source, False), (packed_text_beside_speech, False)],
)
def test_offsets_that_no_other_model_handed_down_divide_what_they_fit(make_model, compiled, device):
    model, states = make_model(device), torch.randn(1, TOKENS, 32, device=device, requires_grad=True)
    out = (torch.compile(model, backend="eager") if compiled else model)(states, **offsets(LENGTHS, device))
    (gradient,) = torch.autograd.grad(out[:, -1].sin().sum(), states)
    assert gradient[0].any(-1).tolist() == [False] * (TOKENS - LENGTHS[-1]) + [True] * LENGTHS[-1]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["compiled", "checkpointed"])
def test_a_tower_as_long_as_the_text_stays_whole(how, device):
    ours, eager = both("llava", device)
    ids, image = (
        pad(one_row(device)[:, :1], (0, 4)),
        torch.randn(1, 3, 8, 8, device=device, requires_grad=True),
    )
    if how == "checkpointed":
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        ours.train()
    run = torch.compile(ours, backend="eager") if how == "compiled" else ours
    packed = run(ids, pixel_values=image, use_cache=False, **offsets([1, 4], device)).logits[:, 1:]
    results = [
        torch.autograd.grad(y.sin().sum(), image)[0]
        for y in (packed, eager(ids[:, 1:], pixel_values=image).logits)
    ]
    assert_close(*results)


@pytest.mark.parametrize("lengths", [[5, TOKENS - 5], [11, 11]], ids=str)
@pytest.mark.parametrize("shown_by", ["attention_mask", "position_ids"])
def test_as_many_documents_as_rows_in_one_row_are_refused(shown_by, lengths, device):
    ids = batch("none", device)["input_ids"][:2]
    shows = {
        "attention_mask": torch.stack([torch.ones_like(ids[0]), torch.zeros_like(ids[0])]),
        "position_ids": positions([lengths[0], TOKENS - lengths[0]], device).expand(2, -1),
    }
    with pytest.raises(ValueError, match="in 2 documents"):
        build("llama", "turbofan").to(device)(ids, **{shown_by: shows[shown_by]}, **offsets(lengths, device))


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("side", ["input_ids", "decoder_input_ids"])
def test_offsets_of_one_side_of_an_encoder_decoder(side, name, device):
    ours, eager = both(name, device)
    inputs = batch("none", device)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :9].flip(0)
    inputs |= offsets([inputs[side].shape[1]] * 3, device)
    assert_same(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


@torch.no_grad()
def test_an_encoder_decoder_that_is_packed_alike_on_both_sides(device):
    ours, eager = both("t5", device)
    ids = one_row(device)
    alone = torch.cat([eager(part, decoder_input_ids=part).logits for part in ids.split(LENGTHS, 1)], 1)
    assert_close(ours(ids, decoder_input_ids=ids, **offsets(LENGTHS, device)).logits, alone)
    with pytest.raises(ValueError, match="the layer has 1 x 9 and 1 x 9"):
        ours(ids, decoder_input_ids=ids[:, :9], **offsets(LENGTHS, device))


@pytest.mark.parametrize(
    ("of_queries", "of_keys", "message"),
    [
        ([0, 30, 23, 69], [0, 30, 23, 69], "must not decrease"),
        ([-1, 23, 46, 69], [-1, 23, 46, 69], "must not decrease"),
        ([0, 4, 8, 69], [0, 30, 40, 69], "keep a document in one row"),
        ([0, 5, 23, 46, 70], [0, 5, 23, 46, 70], "count 70 queries"),
        ([0, 69], [0, 23, 69], r"shapes \[2\] and \[3\]"),
        ([[0, 69]], [[0, 69]], r"shapes \[1, 2\]"),
    ],
)
def test_bad_offsets_are_refused(of_queries, of_keys, message, device):
    given = {"cu_seq_lens_q": torch.tensor(of_queries), "cu_seq_lens_k": torch.tensor(of_keys)}
    with pytest.raises(ValueError, match=message):
        build("llama", "turbofan").to(device)(**batch("none", device), **given)


def test_the_host_waits_once_in_a_forward(device):
    model = build("llama", "turbofan", num_hidden_layers=3).to(device)
    ids, given = one_row(device), offsets(LENGTHS, device)
    with Recorder() as recorder:
        model(ids, **given)
    waits = ("aten::_local_scalar_dense", "aten::is_nonzero", "aten::nonzero")
    assert sum(call in waits for call in recorder.calls) == 1


@pytest.mark.parametrize("marker", ["offsets", "seq_idx"])
@torch.no_grad()
def test_a_mask_that_is_kept_does_not_keep_documents(marker, device):
    model, ids = build("llama", "turbofan").to(device), one_row(device)
    mask = transformers.masking_utils.create_causal_mask(
        model.config, model.model.embed_tokens(ids), None, None
    )
    given, later = markers(marker, LENGTHS, device), markers(marker, LENGTHS[::-1], device)
    model(ids, mask, **given)
    for name, tensor in given.items():
        tensor.data.copy_(later[name])
    assert_close(model(ids, mask, **given).logits, model(ids, **later).logits)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_trains_on_offsets_and_refuses_others():
    """On a GPU the assertion would end the process's use of the device."""
    ours, eager = both("llama", "cpu", num_hidden_layers=1)
    inputs = {"input_ids": one_row("cpu"), "use_cache": False, "position_ids": positions(LENGTHS, "cpu")}
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    actual = logits_and_gradients(ours, inputs | offsets(LENGTHS, "cpu"))
    assert_same(actual, logits_and_gradients(eager, inputs))
    with pytest.raises(RuntimeError, match="do not describe the layer's tokens"):
        ours(**inputs, **offsets([5, 5, 9], "cpu"))


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_forward_replays_with_other_offsets():
    model, ids = build("llama", "turbofan").to("cuda", torch.bfloat16), one_row("cuda")
    given, later = offsets(LENGTHS, "cuda"), offsets(LENGTHS[::-1], "cuda")
    expected = model(ids, **later).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(ids, **given).logits
    for name, tensor in given.items():
        tensor.copy_(later[name])
    graph.replay()
    assert (logits - expected).norm() < 0.02 * expected.norm()
