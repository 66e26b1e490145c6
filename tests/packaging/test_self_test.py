"""`python -m turbofan --check`."""

import sys

import pytest
import torch

from turbofan import __main__, _self_test, ops, optim


def check(monkeypatch, device):
    monkeypatch.setattr(sys, "argv", ["turbofan", "--check", "cuda:0" if device == "cuda" else device])
    __main__.main()


@pytest.mark.large
def test_it_passes(device, monkeypatch, capsys):
    check(monkeypatch, device)
    assert "attention: 32 of 32 checks passed" in capsys.readouterr().out


def with_wrong_gradient(out):
    return out * 1.2 - out.detach() * 0.2


def refuse(out):
    raise RuntimeError("no code for this GPU")


@pytest.mark.parametrize(
    ("operator", "family", "spoil"),
    [
        ("flash_attn_func", "attention", with_wrong_gradient),
        ("rmsnorm", "rmsnorm", lambda out: out * torch.nan),
        ("layernorm", "layernorm", refuse),
        ("add_rmsnorm", "add_rmsnorm", lambda out: (out[0], with_wrong_gradient(out[1]))),
        ("add_layernorm", "add_layernorm", lambda out: (out[0] * 1.1, out[1])),
        ("dequantize_fp8", "quantisers", lambda out: out * 1.1),
        ("flash_attn_fp8_func", "FP8 attention", with_wrong_gradient),
        ("flash_attn_with_kvcache", "attention over a cache", lambda out: out * 1.1),
        ("fp8_linear", "low-precision linear layers", with_wrong_gradient),
        ("qk_norm_rope", "qk_norm_rope", lambda out: (out[0], with_wrong_gradient(out[1]))),
        ("moe_route", "moe_route", lambda out: (out[0], out[1].flip(1))),
        *((name, name, with_wrong_gradient) for name in ("rope", "glu", "grouped_linear", "moe_experts")),
        *((name, name, with_wrong_gradient) for name in ("cross_entropy", "linear_cross_entropy")),
    ],
)
def test_it_fails_on_a_wrong_kernel(operator, family, spoil, monkeypatch, capsys):
    first = next(case for case in _self_test.cases("cpu") if case[0] == family)
    monkeypatch.setattr(_self_test, "cases", lambda device: [first])
    check(monkeypatch, "cpu")
    right = getattr(ops, operator)
    monkeypatch.setattr(ops, operator, lambda *args, **kwargs: spoil(right(*args, **kwargs)))
    with pytest.raises(SystemExit, match="failed its checks on cpu"):
        check(monkeypatch, "cpu")
    assert f"FAILED {family}" in capsys.readouterr().out


def test_it_fails_on_an_optimizer_that_does_not_clip(monkeypatch):
    case = next(case for family, _, case in _self_test.cases("cpu") if family == "AdamW")
    right = optim.AdamW
    monkeypatch.setattr(optim, "AdamW", lambda params, lr, max_grad_norm: right(params, lr))
    assert case() > 1
