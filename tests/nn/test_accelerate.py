"""`turbofan.accelerate` on plain PyTorch: what it replaces, and the look-alikes that it has to leave."""

import copy
import enum
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import turbofan
from tests import ROOT
from tests.support.watcher import Recorder

WIDTH, FEATURES, HEAD = 16, 24, 8


def swiglu(mlp, gate, up):
    return F.silu(gate) * up


class MLP(nn.Module):
    def __init__(self, activate=swiglu, finish=None, **settings):
        super().__init__()
        self.up, self.gate = nn.Linear(WIDTH, FEATURES), nn.Linear(WIDTH, FEATURES)
        self.down, self.activate, self.finish = nn.Linear(FEATURES, WIDTH), activate, finish
        for name, value in settings.items():
            setattr(self, name, value)

    def forward(self, x):
        y = self.down(self.activate(self, self.gate(x), self.up(x)))
        return y if self.finish is None else self.finish(y)


class PackedMLP(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.both, self.down, self.split = nn.Linear(WIDTH, 2 * FEATURES), nn.Linear(FEATURES, WIDTH), split

    def forward(self, x):
        return self.down(swiglu(self, *self.split(self.both(x))))


class Norm(nn.Module):
    def __init__(self, compute, **settings):
        super().__init__()
        self.compute = compute
        vars(self).update(settings)

    def forward(self, x):
        return self.compute(self, x)


def rms(x, eps=1e-6, dim=-1):
    return x * (x.square().mean(dim, keepdim=True) + eps).rsqrt()


def apply_rope(q, k, cos, sin):
    return tuple(t * cos[:, None] + torch.cat([-t[..., 4:], t[..., :4]], -1) * sin[:, None] for t in (q, k))


class Tables(nn.Module):
    def __init__(self, second_half=1.0):
        super().__init__()
        frequencies = 0.3 ** torch.arange(HEAD // 2)
        self.register_buffer("frequencies", frequencies)
        self.second_half = second_half

    def forward(self, x, position_ids):
        angles = position_ids[..., None] * self.frequencies
        angles = torch.cat([angles, angles * self.second_half], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD), nn.RMSNorm(HEAD, elementwise_affine=False)

    def forward(self, x, tables):
        shape = (*x.shape[:2], -1, HEAD)
        q = self.q_norm(self.q(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(shape)).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        q, k = apply_rope(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(), nn.LayerNorm(WIDTH), MLP()

    def forward(self, x, tables):
        stream = x
        x = stream + self.attention(x, tables)
        stream = x
        x = self.norm(x)
        x = self.mlp(x)
        x = stream + x
        return x


class BlockThatReadsItsStream(Block):
    def forward(self, x, tables):
        stream = x
        x = stream + self.attention(x, tables)
        stream = x
        x = self.norm(x)
        x = self.mlp(x)
        x = stream + x
        return x * stream


class Model(nn.Module):
    def __init__(self, block=Block, second_half=1.0):
        super().__init__()
        self.tables, self.block = Tables(second_half), block()
        self.norm = nn.RMSNorm(WIDTH, elementwise_affine=False)

    def forward(self, x):
        tables = self.tables(x, torch.arange(x.shape[1], device=x.device)[None])
        return self.norm(self.block(x, tables))


def step(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    y = model(x)
    y.mul_(torch.randn(y.shape).to(y)).sum().backward()  # results may be edited in place
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def compare(model, original, device="cpu", tokens=(5, 64), dtype=torch.float32):
    """With many tokens, layers that share an input become one product. Returns the kernels that ran."""
    for count in tokens:
        x = 3 * torch.randn(3, count, WIDTH, device=device, dtype=dtype)
        with Recorder() as recorder:
            actual = step(model, x)
        for got, wanted in zip(actual, step(original, x), strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * max(wanted.abs().max().item(), 1))
    return recorder.ours


def accelerated(original, device="cpu"):
    for parameter in original.to(device).parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter)
    model = copy.deepcopy(original)
    return model, original, turbofan.accelerate(model)


def test_a_plain_model(device):
    model, original, report = accelerated(Model(), device)
    assert report.left == {}
    assert report.replaced == {
        "norm": ["block.attention.q_norm", "block.attention.k_norm", "block.norm", "norm"],
        "rope": ["block.attention"],
        "qk_norm": ["block.attention"],
        "mlp": ["block.mlp"],
        "residual": ["block"],
    }
    kernels = compare(model, original, device)
    assert (kernels.count("_norm_fwd"), kernels.count("_rope_fwd")) == (2, 1)
    assert "_glu_produce" in kernels
    assert compare(original, original, device) == []


def test_float64_goes_to_the_original():
    model, original, _ = accelerated(Model())
    assert compare(model.double(), original.double(), dtype=torch.float64) == []


@pytest.mark.programs
def test_transformers_is_not_imported():
    script = (
        "import sys, turbofan; from tests.nn.test_accelerate import Model\n"
        "assert len(turbofan.accelerate(Model()).replaced) == 5 and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


class Kind(enum.Enum):
    GELU, SILU = 1, 2


def by_kind(is_gelu):
    return lambda mlp, gate, up: (F.gelu if is_gelu(mlp) else F.silu)(gate) * up


def clamped(mlp, gate, up):
    gate, up = gate.clamp(max=mlp.limit), up.clamp(-mlp.limit, mlp.limit)
    return gate * torch.sigmoid(mlp.alpha * gate) * (up + 1)


GATED = {
    "the gate second": lambda: MLP(lambda _, gate, up: gate * F.silu(up)),
    "GELU": lambda: MLP(lambda _, gate, up: F.gelu(gate) * up),
    "GELU by tanh": lambda: MLP(lambda _, gate, up: F.gelu(gate, approximate="tanh") * up),
    "clamped": lambda: MLP(clamped, limit=1.5, alpha=1.3),
    "chosen by an enum": lambda: MLP(by_kind(lambda m: m.kind is Kind.GELU), kind=Kind.GELU),
    "chosen by a class": lambda: MLP(
        by_kind(lambda m: isinstance(m.kind, SimpleNamespace)), kind=SimpleNamespace(a=1)
    ),
    "chosen by equality": lambda: MLP(
        by_kind(lambda m: m.kind == SimpleNamespace(a=1)), kind=SimpleNamespace(a=1)
    ),
    "halves": lambda: PackedMLP(lambda h: h.chunk(2, -1)),
    "halves, with the gate second": lambda: PackedMLP(lambda h: h.chunk(2, -1)[::-1]),
    "alternate columns": lambda: PackedMLP(lambda h: (h[..., ::2], h[..., 1::2])),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_mlps(name, device):
    model, original, report = accelerated(GATED[name](), device)
    assert report.replaced == {"mlp": [""]}
    assert {"_glu_produce", "glu"} & set(compare(model, original, device))


def noting(note):
    def activate(mlp, gate, up):
        note(mlp, gate)
        return swiglu(mlp, gate, up)

    return activate


def counted():
    mlp = MLP(noting(lambda m, _: m.calls.add_(1)))
    mlp.register_buffer("calls", torch.zeros(()))
    return mlp


OTHER_ACTIVATION, OTHER_NORM = "its activation is none of", "its results are not those of"
LOOK_ALIKES = {
    "ReLU": (lambda: MLP(lambda _, gate, up: gate.relu() * up), OTHER_ACTIVATION),
    "a distant clamp": (lambda: MLP(lambda _, g, up: F.silu(g) * up.clamp(max=6e4)), OTHER_ACTIVATION),
    "dropout, though not now": (
        lambda: MLP(lambda m, gate, up: F.dropout(F.silu(gate) * up, 0.1, m.training)).eval(),
        OTHER_ACTIVATION,
    ),
    "a detached factor": (lambda: MLP(lambda _, g, up: g * g.sigmoid().detach() * up), "gradients"),
    "a scaled result": (lambda: MLP(finish=lambda y: y * 0.5), "its last layer's result as it is"),
    "a gain that is 1 at first": (
        lambda: MLP(lambda m, gate, up: F.silu(gate) * up * m.gain, gain=nn.Parameter(torch.ones(1, 1))),
        "parameters outside",
    ),
    "a loose tensor": (
        lambda: MLP(lambda m, gate, up: F.silu(gate) * up * m.gain, gain=torch.ones(())),
        "reads the tensor gain",
    ),
    "an auxiliary loss": (
        lambda: MLP(noting(lambda m, gate: setattr(m, "loss", gate.abs().mean()))),
        "changes its loss",
    ),
    "a log": (lambda: MLP(noting(lambda m, gate: m.log.append(gate)), log=[]), "changes its log"),
    "a shared record": (
        lambda: MLP(noting(lambda m, gate: setattr(m.record, "last", gate)), record=SimpleNamespace(last=0)),
        "changes its record.last",
    ),
    "a counter": (counted, "changes its calls"),
    "eps by dtype": (lambda: Norm(lambda _, x: rms(x, torch.finfo(x.dtype).eps)), "depends on the dtype"),
    "a norm of groups": (
        lambda: Norm(lambda m, x: rms(x.unflatten(-1, (-1, m.group))).flatten(-2), group=8),
        OTHER_NORM,
    ),
    "channels first in video": (lambda: Norm(lambda _, x: rms(x, dim=1 if x.ndim == 5 else -1)), OTHER_NORM),
    "a unit length": (lambda: Norm(lambda _, x: F.normalize(x, dim=-1)), OTHER_NORM),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_with_the_reason(name):
    make, reason = LOOK_ALIKES[name]
    model = nn.Sequential(make())
    kind, settings = type(model[0]), repr(vars(model[0]))
    report = turbofan.accelerate(model)
    assert (report.replaced, type(model[0]), repr(vars(model[0]))) == ({}, kind, settings)
    ((given,),) = (reasons.values() for reasons in report.left.values())
    assert reason in given
    assert repr(report).endswith(f"1 x {kind.__name__} (0): {given}")


def with_dropout():
    return MLP(lambda m, gate, up: m.dropout(m.act(gate) * up), dropout=nn.Dropout(0.0), act=nn.SiLU())


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: nn.LayerNorm(WIDTH), lambda m: setattr(m, "eps", 0.5)),
        (GATED["clamped"], lambda m: setattr(m, "limit", 0.5)),
        (with_dropout, lambda m: setattr(m.dropout, "p", 0.5)),
        (with_dropout, lambda m: setattr(m, "act", nn.Tanh())),
        (with_dropout, lambda m: m.act.register_forward_hook(lambda _, x, y: 2 * y)),
        (
            lambda: MLP(by_kind(lambda m: m.config.is_gelu), config=SimpleNamespace(is_gelu=False)),
            lambda m: setattr(m.config, "is_gelu", True),
        ),
    ],
    ids=["eps", "limit", "dropout", "activation", "hook", "config"],
)
def test_a_later_change_is_honoured(make, change):
    model, original, _ = accelerated(make())
    assert compare(model, original)
    change(model), change(original)
    compare(model, original)


def test_later_patches_are_honoured(monkeypatch):
    model, original, _ = accelerated(Model())
    monkeypatch.setitem(globals(), "apply_rope", lambda q, k, cos, sin: (2 * q, k))
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight, self.bias).tanh())
    compare(model, original)
    monkeypatch.setattr(MLP, "forward", lambda self, x: self.down(self.up(x) + self.gate(x)))
    compare(model, original)
    monkeypatch.setattr(Block, "forward", BlockThatReadsItsStream.forward)
    compare(model, original)


def test_a_global_hook_sees_every_call():
    model, original, _ = accelerated(Model())
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 1.1 if x[1:] == () else y):
        compare(model, original)


def test_a_stream_that_is_read_later_is_kept():
    model, original, report = accelerated(Model(BlockThatReadsItsStream))
    assert report.replaced["residual"] == ["block"]
    compare(model, original)


def test_tables_that_split_a_pair_are_left():
    model, original, report = accelerated(Model(second_half=0.5))
    assert "one angle" in report.left["rope"]["block.attention"]
    compare(model, original)


def test_tables_of_another_branch_show_nothing():
    report = turbofan.accelerate(nn.ModuleDict({"text": Model(), "vision": Block()}))
    assert report.replaced["rope"] == ["text.block.attention"]
    assert list(report.left["rope"]) == ["vision.attention"]


def test_tables_that_are_edited_to_split_a_pair_raise():
    model, _, _ = accelerated(Model())
    model.tables.second_half = 0.5
    with pytest.raises(RuntimeError, match="different angles"):
        model(torch.randn(2, 5, WIDTH))


def test_lazy_and_meta_weights():
    with torch.device("meta"):
        model = Model()
        assert len(turbofan.accelerate(model).replaced) == 5
        assert model(torch.randn(2, 5, WIDTH)).shape == (2, 5, WIDTH)
    original = Model()
    model.load_state_dict(copy.deepcopy(original.state_dict()), assign=True)
    assert compare(model, original)
    lazy = nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d())
    assert "no shape yet" in turbofan.accelerate(lazy).left["norm"]["1"]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_within_a_model_is_left_alone():
    traced = torch.jit.trace(nn.Sequential(nn.LayerNorm(WIDTH), MLP()), torch.randn(3, 5, WIDTH))
    original = nn.Sequential(traced, nn.LayerNorm(WIDTH))
    model = copy.deepcopy(original)
    assert turbofan.accelerate(model, fp8="tensorwise").replaced == {"norm": ["1"]}
    x = torch.randn(3, 5, WIDTH)
    torch.testing.assert_close(model(x), original(x))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is a dict"):
        turbofan.accelerate({})
