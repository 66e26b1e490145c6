"""`python -m turbofan --check`."""

import sys

import pytest
import torch

from turbofan import __main__, _self_test, ops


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
