"""`turbofan.nn.SelfAttention`, against plain PyTorch and against GPT-2."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import layer_norm

import turbofan
from tests.softmax import reference as softmax_reference
from tests.support import reference
from turbofan.nn import SelfAttention

BATCH, TOKENS, HEADS, DIM = 3, 11, 4, 16
HIDDEN = HEADS * DIM
RESULTS = ("output", "key", "value", "context", "normalised input")


def random_weights():
    shapes = {"attn_qkvw": (HIDDEN, 3 * HIDDEN), "attn_qkvb": (3 * HIDDEN,), "attn_ow": (HIDDEN, HIDDEN)}
    shapes |= dict.fromkeys(("attn_ob", "norm_w", "norm_b"), (HIDDEN,))
    return {name: torch.randn(shape) * (0.15 if len(shape) == 2 else 1) for name, shape in shapes.items()}


def make_layer(weights=None, **options):
    layer = SelfAttention(HIDDEN, HEADS, **options)
    weights = weights or random_weights()
    layer.load_state_dict({name: weights[name] for name in layer.state_dict()})
    return layer


def definition(x, weights, causal=True, scale=DIM**-0.5, visible=None, bias=None):
    """In x's dtype, with whichever weights are there."""
    weights = {name: weight.to(x) for name, weight in weights.items()}
    if "norm_w" in weights:
        x = layer_norm(x, (HIDDEN,), weights["norm_w"], weights.get("norm_b"), 1e-5)
    qkv = x @ weights["attn_qkvw"] + weights.get("attn_qkvb", 0)
    q, k, v = (part.unflatten(-1, (HEADS, DIM)).transpose(1, 2) for part in qkv.split(HIDDEN, -1))
    bias = None if bias is None else bias.to(x.dtype)
    context = softmax_reference.scaled_softmax(q @ k.mT, scale, visible, bias, causal) @ v
    context = context.transpose(1, 2).flatten(2)
    return context @ weights["attn_ow"] + weights.get("attn_ob", 0), k, v, context, x


def assert_follows(results, x, weights, **options):
    exact, unfused = definition(x.double(), weights, **options), definition(x, weights, **options)
    for case in zip(RESULTS, results, exact, unfused, strict=False):
        reference.assert_accurate(*case)


def real_tokens(device):
    """One row is whole, one padded on the right and one on the left."""
    positions = torch.arange(TOKENS, device=device)
    return torch.stack([positions >= 0, positions < 7, positions >= 3])


def slopes_and_bias(device):
    slopes = 2 ** -torch.arange(1.0, HEADS + 1, device=device)
    positions = torch.arange(TOKENS, device=device)
    return slopes, -slopes[:, None, None] * (positions[:, None] - positions).abs()


def bloom_bias(slopes, keys=TOKENS):
    return (slopes[:, None] * torch.arange(keys, device=slopes.device)).repeat(BATCH, 1)[:, None]


@pytest.fixture
def x(device, dtype):
    return torch.randn(BATCH, TOKENS, HIDDEN).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("use_flash", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("pre_layer_norm", "bias"), [(True, True), (False, False)])
def test_all_five_results(pre_layer_norm, bias, causal, use_flash, x):
    options = {"pre_layer_norm": pre_layer_norm, "bias": bias, "use_flash": use_flash}
    layer = make_layer(causal=causal, **options).to(x)
    results = layer(x, return_all=True)
    assert len(results) == 5
    assert len(layer.state_dict()) == (6 if bias else 2)
    assert_follows(results, x, layer.state_dict(), causal=causal)
    assert torch.equal(layer(x), results[0])


@pytest.mark.parametrize("use_flash", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("form", ["bool", "int", "additive", "-10000", "square"])
def test_masks(form, causal, use_flash, x):
    layer, real = make_layer(causal=causal, use_flash=use_flash).to(x), real_tokens(x.device)
    visible, bias = real[:, None, None], None
    if form == "square":
        mask = visible = torch.rand(BATCH, HEADS, TOKENS, TOKENS, device=x.device) < 0.7
    elif form == "-10000":
        real[2] = True  # or a causal query would see nothing but -10000, and fp32 would lose its scores
        mask = bias = torch.where(real, 0.0, -10000.0)[:, None, None].to(x)
    else:
        additive = torch.where(real, 0, torch.finfo(x.dtype).min).to(x)
        mask = {"bool": real, "int": real.long(), "additive": additive}[form]
    assert_follows([layer(x, mask)], x, layer.state_dict(), causal=causal, visible=visible, bias=bias)


@pytest.mark.parametrize(("form", "causal"), [("slopes", True), ("slopes", False), ("bloom", True)])
def test_alibi_with_an_additive_mask(form, causal, x):
    layer, real = make_layer(causal=causal).to(x), real_tokens(x.device)
    slopes, bias = slopes_and_bias(x.device)
    output = layer(
        x, torch.where(real, 0, -math.inf), alibi=slopes if form == "slopes" else bloom_bias(slopes)
    )
    assert_follows([output], x, layer.state_dict(), causal=causal, visible=real[:, None, None], bias=bias)


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"scale_attention": False}, 1),
        ({"use_mup": True}, 1 / 16),
        ({"scale_attn_by_inverse_layer_idx": True, "layer_idx": 2}, 1 / 12),
        ({"scale_attn_by_inverse_layer_idx": True, "layer_idx": 1, "use_mup": True}, 1 / 32),
        ({"scale_attn_by_inverse_layer_idx": True, "layer_idx": 4, "scale_attention": False}, 1 / 5),
    ],
)
def test_scales(options, scale, x):
    layer = make_layer(**options).to(x)
    assert_follows([layer(x)], x, layer.state_dict(), scale=scale)


def in_steps(layer, x, real, **options):
    outputs, past = [], None
    for begin, end in itertools.pairwise([0, 5, 6, 6, 9, x.shape[1]]):
        output, *past = layer(x[:, begin:end], real[:, :end], layer_past=past, return_all=True, **options)[:3]
        outputs.append(output)
    return torch.cat(outputs, 1), *past


@pytest.mark.parametrize("use_flash", [True, False])
@torch.inference_mode()
def test_steps_from_the_past_give_the_whole(use_flash, x):
    layer, real = make_layer(pre_layer_norm=True, use_flash=use_flash).to(x), real_tokens(x.device)
    slopes, bias = slopes_and_bias(x.device)
    results = in_steps(layer, x, real, alibi=slopes)
    assert_follows(results, x, layer.state_dict(), visible=real[:, None, None], bias=bias)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("names", [("norm_w", "norm_b"), ("norm_w",)])
def test_norm_parameters_of_a_call(names, own, x):
    layer = make_layer(pre_layer_norm=True, norm_parameters=own).to(x)
    given = {name: torch.randn(HIDDEN).to(x) for name in names}
    weights = {name: weight for name, weight in layer.state_dict().items() if "attn" in name}
    assert ("norm_w" in layer.state_dict()) == own
    assert_follows(layer(x, **given, return_all=True), x, weights | given)


def test_the_output_bias_can_be_left_to_the_caller(x):
    layer = make_layer(add_output_bias=False).to(x)
    weights = layer.state_dict()
    assert weights.pop("attn_ob").any()
    assert_follows([layer(x)], x, weights)


@pytest.mark.parametrize("pre_layer_norm", [True, False])
@torch.no_grad()
def test_autocast_takes_16_bit_input_and_past_to_fp32_weights(pre_layer_norm, x):
    layer, real = make_layer(pre_layer_norm=pre_layer_norm).to(x.device), real_tokens(x.device)
    with torch.autocast(x.device.type, x.dtype):
        output = in_steps(layer, x, real)[0]
    expected = definition(x.double(), layer.state_dict(), visible=real[:, None, None])[0]
    assert output.dtype == x.dtype
    assert (output - expected).norm() < 0.03 * expected.norm()


def test_gradients(x):
    layer, real = make_layer(pre_layer_norm=True).to(x), real_tokens(x.device)
    names = list(layer.state_dict())

    def ours(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (x, real))

    def plain(x, *weights):
        return definition(x, dict(zip(names, weights, strict=True)), visible=real[:, None, None])[0]

    reference.assert_matches(ours, plain, [x, *layer.parameters()], [torch.randn_like(x)])


@pytest.mark.parametrize("use_flash", [True, False])
def test_what_runs(use_flash, x):
    """Two products, and no copy between them and attention."""
    layer = make_layer(pre_layer_norm=True, use_flash=use_flash).to(x)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    outermost = [event.name for event in profile.events() if event.cpu_parent is None]
    views = {"aten::t", "aten::unflatten", "aten::unbind", "aten::transpose", "aten::flatten"}
    assert [name for name in outermost if "::" in name and name not in views] == [
        *("turbofan::layernorm", "aten::linear", "turbofan::flash_attn_qkvpacked_func", "aten::linear")
    ]
    names = {event.name for event in profile.events()}
    assert ("aten::bmm" in names) != use_flash
    assert not use_flash or "aten::clone" not in names


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compiles_whole_with_a_growing_past(x):
    layer, real = make_layer(pre_layer_norm=True).to(x), real_tokens(x.device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    past = layer(x[:, :4], real[:, :4], return_all=True)[1:3]
    for end in (6, 9):
        step = (x[:, past[0].shape[2] : end], real[:, :end])
        expected = layer(*step, layer_past=past, return_all=True)
        torch.testing.assert_close(compiled(*step, layer_past=past, return_all=True), expected)
        past = expected[1:3]


def split_over_ranks(device):
    rank, group = dist.get_rank(), dist.group.WORLD
    weights, x = random_weights(), torch.randn(BATCH, TOKENS, HIDDEN).to(device)
    real, (slopes, bias) = real_tokens(device), slopes_and_bias(device)
    output, key, value, context, _ = definition(x, weights, visible=real[:, None, None], bias=bias)
    own = slice(rank * HEADS // 2, (rank + 1) * HEADS // 2)

    def check(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    layer = make_layer(weights, pre_layer_norm=True, group=group, device=device)
    assert layer.attn_qkvw.shape == (HIDDEN, 3 * HIDDEN // 2)
    check(in_steps(layer, x, real, alibi=slopes), (output, key[:, own], value[:, own]))
    check(layer(x, real, alibi=bloom_bias(slopes), return_all=True)[3], context.chunk(2, -1)[rank])
    check(layer(x, bias.expand(BATCH, -1, -1, -1).where(real[:, None, None], -math.inf)), output)

    for add_output_bias in (True, False):
        options = {"all_reduce": False, "add_output_bias": add_output_bias}
        partial = make_layer(layer.state_dict(), pre_layer_norm=True, group=group, device=device, **options)
        term = partial(x, real, alibi=slopes)
        dist.all_reduce(term)
        check(term if add_output_bias else term + partial.attn_ob, output)

    assert weights["attn_qkvw"].shape == (HIDDEN, 3 * HIDDEN), "loading must leave the caller's dict alone"
    with pytest.raises(NotImplementedError, match="no backward"):
        layer(x.requires_grad_())
    with pytest.raises(ValueError, match="heads is 3; it must be a multiple of the group's size, 2"):
        SelfAttention(48, 3, group=group)
    return layer(x.detach())


def test_tensor_parallel(ranks, device):
    first, second = ranks(2, device).run(split_over_ranks, device, timeout=90)
    assert torch.equal(first, second)


@torch.no_grad()
def test_real_gpt2_weights():
    """Each of GPT-2's attention blocks, on the hidden states that real text gives it."""
    from transformers import AutoModel, AutoTokenizer

    from tests.hf.models import pretrained_folder

    folder = pretrained_folder("distilbert/distilgpt2")
    model = AutoModel.from_pretrained(folder, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["A turbofan is a jet engine with a large fan at its front, driven by a turbine.", "It is quiet."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    real, outputs = inputs["attention_mask"], []
    for block in model.h:
        block.attn.register_forward_hook(lambda module, args, results: outputs.append(results[0]))
    result = model(**inputs, output_hidden_states=True, use_cache=True)

    assert len(outputs) == 6
    for block, x, output, cache in zip(
        model.h, result.hidden_states, outputs, result.past_key_values.layers, strict=False
    ):
        layer = turbofan.nn.SelfAttention(768, 12, pre_layer_norm=True, norm_parameters=False)
        qkv, out = block.attn.c_attn, block.attn.c_proj
        layer.load_state_dict(
            {"attn_qkvw": qkv.weight, "attn_qkvb": qkv.bias, "attn_ow": out.weight, "attn_ob": out.bias}
        )
        norm = {"norm_w": block.ln_1.weight, "norm_b": block.ln_1.bias}
        for results in (layer(x, real, **norm, return_all=True), in_steps(layer, x, real, **norm)):
            pairs = [
                (results[0][real > 0], output[real > 0]),
                (results[1], cache.keys),
                (results[2], cache.values),
            ]
            for actual, expected in pairs:
                torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * reference.largest(expected))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", ["attn_qkvw", "attn_ow"])
def test_quantised_weights_are_refused(name, dtype):
    weights = random_weights()
    weights[name] = weights[name].to(dtype)
    message = f"{name} is {dtype}; it must be float32, bfloat16 or float16"
    with pytest.raises(TypeError, match=message):
        make_layer(weights)
    layer = make_layer()
    setattr(layer, name, torch.nn.Parameter(weights[name], requires_grad=False))
    with pytest.raises(TypeError, match=message):
        layer(torch.zeros(1, 1, HIDDEN))
    with pytest.raises(TypeError, match=f"dtype is {dtype}"):
        make_layer(dtype=dtype)


PAST = torch.zeros(BATCH, HEADS, 2, DIM)


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({"heads": 5}, {}, ValueError, "hidden_size is 64; it must be a positive multiple of heads, 5"),
        ({"use_mup": True, "scale_attention": False}, {}, ValueError, "needs scale_attention=True"),
        ({"scale_attn_by_inverse_layer_idx": True}, {}, ValueError, "layer_idx is None"),
        ({"group": [0, 1]}, {}, TypeError, "group is a list"),
        ({"hidden_size": 32}, {}, ValueError, r"input has shape \[3, 11, 64\]"),
        ({}, {"norm_w": torch.ones(HIDDEN)}, ValueError, "with pre_layer_norm=False it must be None"),
        ({"pre_layer_norm": True}, {"norm_b": torch.ones(HIDDEN)}, ValueError, "without norm_w"),
        ({"pre_layer_norm": True, "norm_parameters": False}, {}, ValueError, "each call must pass it"),
        ({}, {"input_mask": torch.ones(BATCH, 1, TOKENS)}, ValueError, "input_mask has shape"),
        ({}, {"input_mask": real_tokens("cpu"), "layer_past": (PAST, PAST)}, ValueError, "cover past tokens"),
        ({}, {"alibi": torch.ones(HEADS + 1)}, ValueError, r"alibi has shape \[5\]"),
        ({}, {"layer_past": (PAST, PAST.transpose(1, 2))}, ValueError, "layer_past's value has shape"),
        ({}, {"layer_past": (PAST.half(), PAST)}, TypeError, "layer_past's key is torch.float16"),
        ({"eps": math.nan}, {}, ValueError, "eps is nan"),
        ({"hidden_size": 64.0}, {}, TypeError, "hidden_size is 64.0"),
        ({"heads": None}, {}, TypeError, "heads is None"),
        (
            {"hidden_size": 1200, "heads": 2},
            {},
            ValueError,
            "hidden_size / heads is 600; it must be at most 512",
        ),
        ({"scale_attn_by_inverse_layer_idx": True, "layer_idx": 0.5}, {}, TypeError, "layer_idx is 0.5"),
        ({}, {"input": None}, TypeError, "input is None; it must be a tensor"),
        ({"dtype": torch.bfloat16}, {}, TypeError, "input is torch.float32; it must be torch.bfloat16"),
        ({"device": "meta"}, {}, ValueError, "input is on cpu; it must be on meta"),
        ({}, {"input_mask": [1] * TOKENS}, TypeError, "input_mask is .*; it must be a tensor"),
        ({}, {"input_mask": torch.ones(2, TOKENS)}, ValueError, r"input_mask has shape \[2, 11\]"),
        ({}, {"input_mask": torch.ones(1, 1, 2, TOKENS)}, ValueError, "input_mask has shape"),
        ({}, {"input_mask": torch.ones(1, TOKENS).double()}, TypeError, "input_mask is torch.float64"),
        ({}, {"alibi": True}, TypeError, "alibi is True; it must be a tensor"),
        ({}, {"alibi": bloom_bias(torch.ones(HEADS)).long()}, TypeError, "alibi is torch.int64"),
        ({}, {"layer_past": (None, None)}, TypeError, "layer_past's key is None"),
        ({}, {"layer_past": (PAST,) * 3}, TypeError, "layer_past is .*; it must be a pair"),
        ({}, {"layer_past": (PAST, PAST.to("meta"))}, ValueError, "layer_past's value is on meta"),
        ({}, {"layer_past": (PAST, PAST[:, :, :1])}, ValueError, "layer_past's value has .* the same tokens"),
    ],
)
def test_refusals(options, arguments, error, message):
    options = {"hidden_size": HIDDEN, "heads": HEADS} | options
    with pytest.raises(error, match=message):
        SelfAttention(**options)(**{"input": torch.zeros(BATCH, TOKENS, HIDDEN)} | arguments)
