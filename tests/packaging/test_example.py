"""The examples, run the way a user runs them."""

import math
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from tests import ROOT

pytest.importorskip("megatron.core")
pytest.importorskip("tqdm")

from tests.megatron.models import CAN_INSTALL, megatron_running

pytestmark = pytest.mark.programs

EXAMPLE = ROOT / "examples" / "train_gpt.py"
PLOT = EXAMPLE.with_name("plot_losses.py")


def train_with(providers, folder, *arguments, environment=None):
    def train(provider):
        command = [sys.executable, EXAMPLE, "--provider", provider, "--losses", folder / provider, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr
        return result

    with ThreadPoolExecutor() as pool:
        return list(pool.map(train, providers))


# Importing takes most of a short run's time, so these runs share it.
FORKED_RUNS = """
import multiprocessing, runpy, sys
example, folder, providers, *arguments = sys.argv[1:]
main = runpy.run_path(example)["main"]
for provider in providers.split():
    sys.argv[1:] = ["--provider", provider, "--losses", f"{folder}/{provider}", *arguments]
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == 0
"""


def reported(result, label):
    return float(re.search(rf"^{label}.*: ([\d,.]+)$", result.stdout, re.MULTILINE)[1].replace(",", ""))


def test_providers_learn_alike_on_the_cpu(tmp_path):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    providers = ["turbofan", "stock", "fp8", "mxfp4", *(["fused"] if CAN_INSTALL else [])]
    arguments = ["--steps", "10", "--seed", "3"]
    (ours,) = train_with(providers[:1], tmp_path, *arguments, environment=no_gpu)
    command = [sys.executable, "-c", FORKED_RUNS, EXAMPLE, tmp_path, " ".join(providers[1:]), *arguments]
    stock = subprocess.run(command, env=no_gpu, capture_output=True, text=True, timeout=900)
    assert stock.returncode == 0, stock.stderr
    assert "stock provider" in stock.stdout.partition("\n")[0], "`reported` reads the first run's lines"
    assert "on the CPU" in ours.stdout
    assert "10/10" in ours.stderr
    assert not re.search("Transformer ?Engine|Apex", ours.stderr)
    assert reported(ours, "tokens a second") > 0
    assert reported(ours, "first loss") == pytest.approx(math.log(256), rel=0.05)
    assert reported(ours, "mean loss of the last 10") < 0.9 * reported(ours, "first loss")
    for label in ("first loss", "mean loss"):
        assert reported(ours, label) == pytest.approx(reported(stock, label), rel=2e-4)

    losses = {name: [float(line) for line in (tmp_path / name).read_text().split()] for name in providers}
    assert sum(losses["turbofan"]) / 10 == pytest.approx(reported(ours, "mean loss"), abs=1e-4)
    if CAN_INSTALL:
        assert losses["fused"] == pytest.approx(losses["stock"], rel=2e-4)
    for name, tolerance in (("fp8", 0.02), ("mxfp4", 0.05)):
        assert losses[name] == pytest.approx(losses["turbofan"], rel=tolerance)
        assert losses[name] != pytest.approx(losses["turbofan"], rel=1e-4)


@pytest.mark.gpu
def test_providers_end_within_one_percent_after_300_steps(capsys, tmp_path):
    runs = train_with(["turbofan", "stock"], tmp_path, "--steps", "300")
    ours, stock = (reported(run, "mean loss of the last 50") for run in runs)
    with capsys.disabled():
        print(f"\nmean loss of the last 50 steps: turbofan {ours:.4f}, stock {stock:.4f}")
    assert "bfloat16" in runs[0].stdout
    assert ours < 0.5 * reported(runs[0], "first loss")
    assert ours == pytest.approx(stock, rel=0.01)


@pytest.mark.gpu
@pytest.mark.skipif(not CAN_INSTALL, reason="install() needs megatron-core 0.21")
@pytest.mark.parametrize(
    ("model", "recipe", "allowed"), [("small", "delayed", 0.01), ("moe", "blockwise", 0.015)]
)
def test_everything_fused_follows_stock_for_500_steps(capsys, tmp_path, model, recipe, allowed):
    arguments = ["--steps", "500", "--model", model]
    runs = train_with(["stock", "fused"], tmp_path, *arguments)
    runs += train_with(["fused"], tmp_path, *arguments, "--fp8", recipe)
    stock, bf16, fp8 = (reported(run, "mean loss of the last 50") for run in runs)
    with capsys.disabled():
        print(f"\nmean loss of the last 50 steps: stock {stock:.4f}, fused {bf16:.4f}, in FP8 {fp8:.4f}")
    assert bf16 == pytest.approx(stock, rel=0.005)
    assert fp8 == pytest.approx(stock, rel=allowed)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_every_provider_starts_from_the_same_weights(example):
    def weights(provider):
        torch.manual_seed(0)
        return dict(example["build_model"](example["CPU_RECIPE"], provider).named_parameters())

    with megatron_running("cpu"):
        for provider in ("fp8", "mxfp4"):
            torch.testing.assert_close(weights(provider), weights("turbofan"), rtol=0, atol=0)


def test_the_large_model_has_100m_parameters(example):
    with megatron_running("cpu"):
        model = example["build_model"](
            replace(example["CPU_RECIPE"], **example["MODELS"]["large"]), "turbofan"
        )
    assert sum(weight.numel() for weight in model.parameters()) // 10**6 == 101


def test_any_bytes_are_tokens(example, tmp_path):
    text = "naïve\r\n".encode("utf-16") + bytes([0, 255])
    (tmp_path / "text").write_bytes(text)
    tokens = example["read_tokens"](tmp_path / "text", at_least=len(text))
    # The shortest text allowed holds exactly one window.
    recipe = example["Recipe"](
        "cpu", None, layers=1, heads=2, sequence=len(text) - 1, batch=2, learning_rate=0
    )
    assert next(example["batches"](tokens, recipe, seed=0)).tolist() == [list(text)] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "cannot read"), (".", "cannot read"), ("empty", "is empty"), ("short", "has only 5 bytes")],
)
def test_unusable_text_is_named(example, monkeypatch, tmp_path, name, message):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--text", str(tmp_path / name)])
    with pytest.raises(SystemExit, match=message) as stop:
        example["main"]()
    assert str(tmp_path / name) in str(stop.value)


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--seed", "-1"], ["--fp8", "delayed"]])
def test_out_of_range_option_is_named(example, monkeypatch, capsys, arguments):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    with pytest.raises(SystemExit):
        example["main"]()
    assert f"error: {arguments[0]} must be" in capsys.readouterr().err


def test_unwritable_losses_file_is_named_before_training(example, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--losses", str(tmp_path / "missing" / "losses")])
    with pytest.raises(SystemExit, match=r"cannot write --losses .*missing"):
        example["main"]()
    assert not capsys.readouterr().out


def plot(folder, **runs):
    for name, losses in runs.items():
        (folder / f"{name}.txt").write_text("\n".join(map(str, losses)))
    command = [sys.executable, PLOT, *(f"{name}.txt" for name in runs), "--output", "losses.svg"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_plot_draws_and_compares_the_runs(tmp_path):
    result = plot(tmp_path, bf16=[5] * 20 + [2] * 50, fp8=[5] * 20 + [2.03] * 50)
    assert "| bf16 | 2.0000 | +0.00% |\n| fp8 | 2.0300 | +1.50% |" in result.stdout
    svg = ElementTree.parse(tmp_path / "losses.svg")
    assert {"bf16", "fp8"} < {label.text for label in svg.findall("{*}text")}
    heights = [
        [-float(point.split(",")[1]) for point in line.get("points").split()]
        for line in svg.findall("{*}polyline")
    ]
    bf16, fp8, no_gap, gap = (curve for curve in heights if len(curve) == 70)
    assert bf16[0] == fp8[0] > fp8[-1] > bf16[-1]
    assert no_gap[-1] == gap[0] < gap[-1]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([3, 2], "the same number"),
        ([], "two or more"),
        ([3, math.nan, 1], "positive"),
        ("abc", "cannot read"),
    ],
)
def test_plot_names_an_unusable_file(tmp_path, second, message):
    result = plot(tmp_path, first=[3, 2, 1], second=second)
    assert result.returncode != 0
    assert message in result.stderr
