"""accelerate's fused loss is the model's own loss, whatever the model does between its head and that."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.nn.functional import cross_entropy

pytest.importorskip("transformers")

import transformers

import turbofan
from tests.hf.losses import (
    SETTINGS,
    Work,
    gradients,
    labelled,
    pair,
    untouched,
    with_lora,
    with_the_loss_alone,
)
from tests.hf.models import TOKENS, VOCABULARY, assert_same

FUSED, UNFUSED = (1, 0), (0, 1)


def compare(ours, stock, inputs, counts=FUSED, classes=VOCABULARY):
    with Work(classes) as work:
        actual = gradients(ours, ours(**inputs).loss)
    assert work.counts == counts
    assert_same(actual, gradients(stock, stock(**inputs).loss))
    return work


@pytest.mark.parametrize("name", SETTINGS)
def test_models(name, device):
    ours, stock = pair(name, device)
    compare(ours, stock, labelled(device))
    assert_same(*({"logits": model(**labelled(device)).logits.detach()} for model in (ours, stock)))


@pytest.mark.parametrize(
    "more",
    [
        lambda labels: {"num_items_in_batch": 100},
        lambda labels: {"num_items_in_batch": labels.new_tensor(100)},
        lambda labels: {"shift_labels": labels.flip(1)},
        lambda labels: {"labels": labels.clamp(min=7), "ignore_index": 7},
        lambda labels: {"labels": labels[:, -5:], "logits_to_keep": 5},
        lambda labels: {"labels": labels[:, :2], "logits_to_keep": labels.new_tensor([9, 4])},
    ],
)
def test_arguments(more, device):
    inputs = labelled(device)
    compare(*pair("llama", device), inputs | more(inputs["labels"]))


def test_labels_by_position_and_a_tuple_of_results():
    ours, stock = pair()
    given = labelled()
    names = list(inspect.signature(ours.forward).parameters)
    assert names == list(inspect.signature(stock.forward).parameters)
    args = [given.get(name) for name in names[: names.index("labels") + 1]]
    with Work() as work:
        actual = ours(*args, return_dict=False)
    assert type(actual) is tuple
    assert work.counts == FUSED
    torch.testing.assert_close(actual[:2], stock(*args, return_dict=False)[:2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("items", [None, 0, 5])
def test_every_label_ignored(items, device):
    inputs = labelled(device) | {"num_items_in_batch": items}
    inputs["labels"].fill_(-100)
    actual, expected = (gradients(model, model(**inputs).loss) for model in pair("llama", device))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "phi"])
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_16_bits_are_as_accurate_as_the_models_own(name, weights, autocast, device):
    inputs, exact = labelled(device), untouched(name, device)
    stock = untouched(name, device, weights)
    ours = with_the_loss_alone(stock)

    def run(model, dtype):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            outputs = model(**inputs)
        found = gradients(model, outputs.loss * 64)
        return outputs, found.pop("loss"), torch.cat([t.flatten().float() for t in found.values()])

    with Work() as work:
        outputs, loss, actual = run(ours, autocast)
    assert work.counts == FUSED
    (theirs, their_loss, unfused), (_, _, wanted) = run(stock, autocast), run(exact, None)
    torch.testing.assert_close(loss, their_loss, rtol=2e-3, atol=0)
    assert (actual - wanted).norm() <= 1.5 * (unfused - wanted).norm()
    torch.testing.assert_close(outputs.logits, theirs.logits, rtol=0, atol=0)  # read outside autocast


def flat(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def edited_after_a_copy(logits, labels):
    copied = logits * 2
    logits[..., 3] = 0
    return flat(copied, labels) + flat(logits, labels)


def edited_after_a_view(logits, labels):
    matrix = logits.view(-1, VOCABULARY)
    logits.mul_(3)
    return cross_entropy(matrix, labels.view(-1))


def scaled_without_gradient(logits, labels):
    with torch.no_grad():
        scaled = logits * 2
    return flat(scaled, labels) + flat(logits, labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


OWN_LOSSES = {
    "shifted": (FUSED, lambda z, t: flat(z[..., :-1, :].contiguous(), t[:, 1:])),
    "fewer classes": (FUSED, lambda z, t: flat(z[..., 2:40].contiguous(), t.clamp(max=37))),
    "uneven cap": (FUSED, lambda z, t: flat(3 * torch.tanh(z * 0.7) / 0.5, t)),
    "smoothed": (FUSED, lambda z, t: flat(z, t, label_smoothing=0.2, reduction="sum")),
    "each token": (FUSED, lambda z, t: flat(z, t, reduction="none").square().mean()),
    "two losses": ((2, 0), lambda z, t: flat(z, t) + flat(z / 2, t.flip(1))),
    "z-loss": ((1, 1), lambda z, t: flat(z, t) + z.logsumexp(-1).square().mean()),
    "negative scale": (UNFUSED, lambda z, t: flat(z * -1, t)),
    "scale in a tensor": (UNFUSED, lambda z, t: flat(z * t.new_tensor(2), t)),
    "rounding division": (UNFUSED, lambda z, t: flat(z.div(2, rounding_mode="floor") + z, t)),
    "two caps": (UNFUSED, lambda z, t: flat(z.tanh().tanh(), t)),
    "narrower type": (UNFUSED, lambda z, t: flat(z.to(torch.float16).float(), t)),
    "class weights": (UNFUSED, lambda z, t: flat(z, t, weight=torch.arange(VOCABULARY).to(z.device) + 1.0)),
    "classes in the middle": (UNFUSED, lambda z, t: cross_entropy(z.transpose(1, 2), t)),
    "regrouped": (UNFUSED, lambda z, t: cross_entropy(z.view(-1, TOKENS), t.new_ones(3 * VOCABULARY))),
    "every other token": (UNFUSED, lambda z, t: flat(z[:, ::2], t[:, ::2])),
    "autograd function": (UNFUSED, lambda z, t: flat(Reversed.apply(z), t)),
    "edited after a copy": ((0, 2), edited_after_a_copy),
    "edited after a view": (UNFUSED, edited_after_a_view),
    "scaled without gradient": (UNFUSED, scaled_without_gradient),
}


def with_own_loss(name, device="cpu"):
    models = pair("phi", device)
    for model in models:
        model.loss_function = lambda logits, labels, **_: OWN_LOSSES[name][1](logits, labels)
    return models


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_models_own_loss(name, device):
    compare(*with_own_loss(name, device), labelled(device), OWN_LOSSES[name][0])


HOOKS = {
    "input": (FUSED, lambda head: head.register_forward_pre_hook(lambda _, args: args[0].flip(-1))),
    "scale": (FUSED, lambda head: head.register_forward_hook(lambda _, args, z: z * 0.5)),
    "edit": (UNFUSED, lambda head: head.register_forward_hook(lambda _, args, z: z.clamp_(max=0.5))),
    "backward": (UNFUSED, lambda head: head.register_full_backward_pre_hook(lambda _, dz: (dz[0] * 3,))),
    "tensor": (
        UNFUSED,
        lambda head: head.register_forward_hook(lambda _, args, z: z.register_hook(torch.neg) and None),
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_on_the_head(name):
    models = pair()
    for model in models:
        HOOKS[name][1](model.lm_head)
    compare(*models, labelled(), HOOKS[name][0])


def test_a_hook_that_takes_the_weight_away():
    """As offloading does."""
    ours, stock = pair()
    weight = ours.lm_head.weight.data
    ours.lm_head.register_forward_hook(lambda head, *_: setattr(head.weight, "data", weight.new_empty(0)))
    with torch.no_grad():
        actual, expected = (model(**labelled()) for model in (ours, stock))
    assert_same(*({"loss": outputs.loss, "logits": outputs.logits} for outputs in (actual, expected)))


@pytest.mark.parametrize("change", ["resized", "set", "assigned"])
def test_a_head_that_is_replaced_later(change):
    models = pair("qwen3")
    for model in models:
        torch.manual_seed(1)
        if change == "resized":
            model.resize_token_embeddings(60, mean_resizing=False)
        elif change == "set":
            model.set_output_embeddings(torch.nn.Linear(32, VOCABULARY))
        else:
            model.lm_head = torch.nn.Linear(32, VOCABULARY)
    compare(*models, labelled(), classes=models[0].lm_head.out_features)


@pytest.mark.parametrize("is_first", [True, False], ids=["accelerate first", "PEFT first"])
@pytest.mark.parametrize(
    ("options", "counts"),
    [({}, FUSED), ({"modules_to_save": ["lm_head"]}, FUSED), ({"target_modules": ["lm_head"]}, (0, 2))],
    ids=["frozen head", "saved head", "adapted head"],
)
def test_lora(options, counts, is_first):
    ours, stock = (
        with_lora(model, **options) for model in (pair() if is_first else (untouched(), untouched()))
    )
    report = turbofan.accelerate(ours)
    assert ("loss" in report.replaced) == (counts == FUSED)
    work = compare(ours, stock, labelled(), counts)
    if not options:
        ((dx, dweight, _),) = (
            results for name, results in work.calls if name == "turbofan::_linear_loss_bwd"
        )
        assert dx is not None
        assert dweight is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant, device):
    models = pair("gemma2", device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(*models, labelled(device))


def test_a_checkpoint_around_the_whole_model():
    ours, stock = pair("gemma2")
    loss = torch.utils.checkpoint.checkpoint(
        lambda: ours(**labelled(), use_cache=False).loss, use_reentrant=False
    )
    assert_same(gradients(ours, loss), gradients(stock, stock(**labelled()).loss))


def test_without_labels_the_logits_are_plain(device):
    ours, stock = pair("gemma2", device)
    with pytest.raises(ValueError, match="batch_size"):
        ours(**labelled(device) | {"labels": labelled(device, rows=2)["labels"]})
    ids = labelled(device)["input_ids"]
    assert type(ours(ids).logits) is torch.Tensor
    actual, expected = (model.generate(ids, max_new_tokens=4, do_sample=False) for model in (ours, stock))
    assert torch.equal(actual, expected)


def test_func_grad():
    stock = untouched()
    actual, expected = (
        torch.func.grad(lambda p, m=model: torch.func.functional_call(m, p, (), labelled()).loss)(
            dict(model.named_parameters())
        )
        for model in (with_the_loss_alone(stock), stock)
    )
    assert_same(actual, expected)


@pytest.mark.gpu
def test_a_captured_forward_has_logits_in_each_replay():
    stock = untouched("llama", "cuda")
    ours, inputs, graph = with_the_loss_alone(stock), labelled("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(**inputs)
        with torch.cuda.graph(graph):
            outputs = ours(**inputs)
        for seed in (2, 3):
            inputs["input_ids"].copy_(labelled("cuda", seed=seed)["input_ids"])
            graph.replay()
            assert_same({"logits": outputs.logits}, {"logits": stock(**inputs).logits})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_is_fused_and_apart(duplicate):
    ours, stock = pair("qwen3")
    copied = duplicate(ours)
    ours.lm_head.weight.data.zero_()
    compare(copied, stock, labelled())
    with Work() as work:
        stock(**labelled())
    assert work.counts == UNFUSED


def test_a_saved_model_loads_without_turbofan(tmp_path):
    ours, stock = pair("qwen3")
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["Qwen3ForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_report_says_why_a_loss_is_left():
    class Normed(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, torch.nn.functional.normalize(self.weight))

    model = untouched()
    model.lm_head = Normed(32, VOCABULARY)
    assert turbofan.accelerate(model).left["loss"] == {"": "its head is a Normed, not a torch.nn.Linear"}
    model = untouched()
    model.forward = lambda **inputs: None
    assert turbofan.accelerate(model).left["loss"] == {"": "something else has replaced its forward"}
    assert type(model.lm_head) is torch.nn.Linear
