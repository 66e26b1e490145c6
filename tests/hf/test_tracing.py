"""A graph that was traced on a plain batch must serve a padded or a packed one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.hf.models import TOKENS, VOCABULARY, assert_same, batch, build, ours_and_eager

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated"),
]

CASES = [
    ("mistral", "left"),
    ("bert", "right"),
    ("llama", "position_ids"),
    ("llama", "seq_idx"),
    ("llama", "offsets"),
]


class Logits(torch.nn.Module):
    """Without a cache transformers looks for documents itself, and not in a way that each tracer allows."""

    def __init__(self, model, kind, use_cache=True):
        super().__init__()
        self.model, self.kind, self.use_cache = model.eval().requires_grad_(False), kind, use_cache

    def forward(self, ids, marker):
        if self.kind == "offsets":
            return self.model(
                ids, cu_seq_lens_q=marker, cu_seq_lens_k=marker, use_cache=self.use_cache
            ).logits
        if self.kind in ("position_ids", "seq_idx"):
            return self.model(ids, **{self.kind: marker}, use_cache=self.use_cache).logits
        return self.model(ids, marker, use_cache=False).logits * marker[..., None]


def inputs(kind, device, tokens=TOKENS, is_plain=False):
    """Unless they are plain, rows are padded, or have a second document from their token 7 on."""
    ids, index = batch("none", device, tokens)["input_ids"], torch.arange(tokens, device=device).repeat(3, 1)
    cut = tokens if is_plain else 7
    if kind == "offsets":
        ends = [row * tokens + end for row in range(3) for end in (cut, tokens)]
        return ids, torch.tensor([0, *ends], dtype=torch.int32, device=device)
    if kind in ("position_ids", "seq_idx"):
        return ids, (index >= cut).long() if kind == "seq_idx" else index - cut * (index >= cut)
    return ids, batch("ones" if is_plain else kind, device, tokens)["attention_mask"]


def expected(eager, kind, device, tokens=TOKENS):
    kind = "position_ids" if kind in ("offsets", "seq_idx") else kind  # RoPE sees only distances
    return {"logits": Logits(eager, kind, use_cache=False)(*inputs(kind, device, tokens))}


def jit(model, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has torch.jit.trace")
    return torch.jit.trace(model, example)


def export(model, example, strict):
    tokens = {1: torch.export.Dim.DYNAMIC}
    shapes = (tokens, tokens if example[1].ndim == 2 else None)
    return torch.export.export(model, example, dynamic_shapes=shapes, strict=strict).module()


def compiled(model, example):
    model = torch.compile(model, backend="eager", fullgraph=True)
    model(*example)
    return model


def with_fake_tensors(model, example):
    return make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(*example)


# name: (the tracer, the length of the batch that its graph is then given)
TRACERS = {
    "jit": (jit, TOKENS + 6),
    "make_fx": (lambda model, example: make_fx(model)(*example), TOKENS),
    "make_fx, fake": (with_fake_tensors, TOKENS),
    "export": (lambda model, example: export(model, example, strict=False), TOKENS + 6),
    "export, strict": (lambda model, example: export(model, example, strict=True), TOKENS + 6),
    "compile": (compiled, TOKENS),
}
DYNAMO = ("export, strict", "compile")  # slow, and test_hf.py has the other kinds


@pytest.mark.parametrize(
    ("tracer", "name", "kind"),
    [(tracer, *case) for tracer in TRACERS for case in CASES if tracer not in DYNAMO or case[1] == "offsets"],
)
@pytest.mark.usefixtures("fresh_compiler")
def test_a_trace_serves_other_batches(tracer, name, kind, device):
    trace, tokens = TRACERS[tracer]
    ours, eager = ours_and_eager(name, device, num_hidden_layers=1)
    graph = trace(Logits(ours, kind), inputs(kind, device, is_plain=True))
    assert_same({"logits": graph(*inputs(kind, device, tokens))}, expected(eager, kind, device, tokens))


@pytest.mark.parametrize("tracer", ["jit", "make_fx, fake"])
def test_a_trace_of_the_documents_that_transformers_finds(tracer, device):
    (trace, tokens), kind = TRACERS[tracer], "position_ids"
    ours, eager = ours_and_eager("llama", device, num_hidden_layers=1)
    graph = trace(Logits(ours, kind, use_cache=False), inputs(kind, device, is_plain=True))
    assert_same({"logits": graph(*inputs(kind, device, tokens))}, expected(eager, kind, device, tokens))


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_fake_tensors(name, kind, device):
    model, given = Logits(ours_and_eager(name, device)[0], kind), inputs(kind, device)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(*map(mode.from_tensor, given)).shape == (3, TOKENS, VOCABULARY)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_meta_tensors(name, kind):
    model = Logits(build(name, "turbofan").to("meta"), kind)
    assert model(*(t.to("meta") for t in inputs(kind, "cpu"))).shape == (3, TOKENS, VOCABULARY)
