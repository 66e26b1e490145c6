"""After a fused loss, outputs.logits are the untouched model's, or an error says why not."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("transformers")

from accelerate.utils import convert_to_fp32

import turbofan
from tests.hf.losses import Work, cpu_bytes, gradients, labelled, untouched, with_the_loss_alone
from tests.hf.models import assert_same


def both(*args, **kwargs):
    stock = untouched(*args, **kwargs)
    return with_the_loss_alone(stock), stock


def reloaded(t):
    torch.save(t, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


class Tagged(torch.Tensor):
    pass


READERS = {
    "attribute": lambda outputs: outputs.logits + 0,
    "key": lambda outputs: outputs["logits"][:, -1],
    "index": lambda outputs: outputs[1].argmax(-1),
    "to_tuple": lambda outputs: outputs.to_tuple()[1].detach(),
    "items": lambda outputs: torch.cat([dict(outputs.items())["logits"]] * 2),
    "pytree": lambda outputs: tree_leaves(outputs)[1].mT,
    "pickle": lambda outputs: pickle.loads(pickle.dumps(outputs)).logits,
    "save": lambda outputs: reloaded(outputs.logits),
    "deepcopy": lambda outputs: copy.deepcopy(outputs).logits,
    "numpy": lambda outputs: torch.from_numpy(outputs.logits.cpu().numpy()),
    "tolist": lambda outputs: torch.tensor(outputs.logits.tolist()),
    "repr": lambda outputs: torch.tensor(list(repr(outputs.logits).encode())),
    "data": lambda outputs: outputs.logits.data,
    "dlpack": lambda outputs: torch.from_dlpack(outputs.logits),
    "storage": lambda outputs: outputs.loss.new_empty(0).set_(outputs.logits.untyped_storage()),
    "constructor": lambda outputs: torch.as_tensor(outputs.logits, dtype=torch.float64),
    "keyword": lambda outputs: torch.softmax(input=outputs.logits, dim=-1),
    "reshaped in place": lambda outputs: outputs.logits.transpose_(0, 1) + 0,
    "other subclass": lambda outputs: outputs.logits * outputs.loss.new_ones(()).as_subclass(Tagged),
}


@pytest.mark.parametrize("name", READERS)
def test_readers(name, device):
    with torch.no_grad():
        actual, expected = (model(**labelled(device), use_cache=False) for model in both("gemma2", device))
    actual, expected = READERS[name](actual), READERS[name](expected)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_array_interface_has_their_address():
    with torch.no_grad():
        logits = both("llama", "cuda")[0](**labelled("cuda")).logits
    assert logits.__cuda_array_interface__["data"][0] == logits.data_ptr() != 0


def test_they_are_computed_once_and_not_by_asking_about_them():
    ours, stock = both("llama", dtype=torch.bfloat16)
    with Work() as work:
        logits = convert_to_fp32(ours(**labelled())).logits
        expected = (3, 23, 53), torch.float32, torch.device("cpu"), True, 3
        assert (logits.shape, logits.dtype, logits.device, logits.requires_grad, len(logits)) == expected
        assert work.counts == (1, 0)
        logits.sum(), logits.max()
        assert work.counts == (1, 1)
    assert torch.equal(logits, stock(**labelled()).logits.float())


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 2 * x / x.numel()


def first_read_without_gradient(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits.square().mean()


def edited_through_a_view(logits):
    logits[:, 1:].mul_(3)
    return Squared.apply(logits)


@pytest.mark.parametrize("name", ["phi", "gemma2"])
@pytest.mark.parametrize(
    "term",
    [
        lambda z: z.softmax(-1)[..., 0].sum(),
        Squared.apply,
        first_read_without_gradient,
        edited_through_a_view,
    ],
)
def test_they_have_gradients(name, term, device):
    def run(model):
        outputs = model(**labelled(device))
        return gradients(model, outputs.loss + term(outputs.logits))

    assert_same(*map(run, both(name, device)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_forwards_grad_mode_counts(mode):
    ours, stock = both("gemma2")
    with mode():
        actual, expected = ours(**labelled()), stock(**labelled())
    assert not (actual.logits + 0).requires_grad
    assert torch.equal(actual.logits, expected.logits)
    outputs = ours(**labelled())
    with mode():
        outputs.logits.argmax(-1)
    assert_same(
        gradients(ours, outputs.logits.square().sum()),
        gradients(stock, stock(**labelled()).logits.square().sum()),
    )


def test_a_later_autocast_does_not_count():
    actual, expected = (model(**labelled()) for model in both())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(actual.logits, expected.logits)


@pytest.mark.parametrize("way", ["retain_grad", "hook", "grad"])
def test_the_losss_gradient_passes_through_them_on_request(way, device):
    def run(model):
        outputs = model(**labelled(device))
        if way == "grad":
            return {"logits": torch.autograd.grad(outputs.loss, outputs.logits)[0]}
        outputs.logits.retain_grad() if way == "retain_grad" else outputs.logits.register_hook(torch.relu)
        found = gradients(model, 3 * outputs.loss)
        return found | {"logits": outputs.logits.grad} if way == "retain_grad" else found

    assert_same(*map(run, both("gemma2", device)))


def stepped(kind, **options):
    return lambda model: kind(model.parameters(), lr=1e-2, **options).step()


def one_bit(model):
    model.lm_head.weight.data.view(torch.int32)[17, 5] ^= 1


def swapped(dim):
    return lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.data.roll(2, dim))


EDITS = {
    "AdamW": stepped(torch.optim.AdamW),
    "fused AdamW": stepped(torch.optim.AdamW, fused=True),
    "our AdamW": stepped(turbofan.optim.AdamW),
    "load_state_dict": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
    "one bit": one_bit,
    "negated": lambda model: model.lm_head.weight.data.neg_(),
    "rows moved": swapped(0),
    "columns moved": swapped(1),
    "converted": lambda model: model.bfloat16(),
    "freed": lambda model: model.lm_head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", EDITS)
def test_reading_after_the_head_has_changed_raises(name, device):
    ours, _ = both("qwen3", device)
    unread, read = ours(**labelled(device)), ours(**labelled(device))
    before = read.logits.detach().clone()
    unread.loss.backward()
    EDITS[name](ours)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="head has been changed"):
            unread.logits.argmax(-1)
    assert torch.equal(read.logits, before)


def test_they_outlast_what_leaves_the_weight_alone(device):
    ours, stock = both("phi", device)
    ours.lm_head.weight.requires_grad_(False)
    outputs = ours(**labelled(device), output_hidden_states=True)
    outputs.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=1.0).step()  # the head's bias too
    outputs.hidden_states[-1].data.zero_()
    ours(**labelled(device, seed=2))
    assert torch.equal(outputs.logits, stock(**labelled(device)).logits)


def test_a_weight_of_odd_width_is_copied():
    ours, stock = both("opt", word_embed_proj_dim=7)
    outputs = ours(**labelled())
    ours.lm_head.weight.data.zero_()
    assert torch.equal(outputs.logits, stock(**labelled()).logits)


@pytest.mark.parametrize("held", ["outputs", "loss"])
def test_holding_the_outputs_holds_little(held):
    ours, _ = both("gemma2", vocab_size=8192)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            outputs = convert_to_fp32(ours(**labelled(), use_cache=False))
        outputs.loss.backward()
        ours.zero_grad()
        return outputs if held == "outputs" else outputs.loss

    assert cpu_bytes(step)[1] < (ours.lm_head.weight.nbytes / 8 if held == "outputs" else 256)
