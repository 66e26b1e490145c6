"""examples/train_gpt.py, run the way a user runs it."""

import math
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("megatron.core")
pytest.importorskip("tqdm")

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_gpt.py"


def train_with_both_providers(*arguments, environment=None):
    def train(provider):
        command = [sys.executable, EXAMPLE, "--provider", provider, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr
        return result

    with ThreadPoolExecutor() as pool:
        return list(pool.map(train, ["turbofan", "stock"]))


def reported(result, label):
    return float(re.search(rf"^{label}.*: ([\d,.]+)$", result.stdout, re.MULTILINE)[1].replace(",", ""))


def test_providers_learn_alike_on_the_cpu():
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ours, stock = train_with_both_providers("--steps", "10", "--seed", "3", environment=no_gpu)
    assert "on the CPU" in ours.stdout
    assert "10/10" in ours.stderr
    assert not re.search("Transformer ?Engine|Apex", ours.stderr)
    assert reported(ours, "tokens a second") > 0
    assert reported(ours, "first loss") == pytest.approx(math.log(256), rel=0.05)
    assert reported(ours, "mean loss of the last 10") < 0.9 * reported(ours, "first loss")
    for label in ("first loss", "mean loss"):
        assert reported(ours, label) == pytest.approx(reported(stock, label), rel=2e-4)


@pytest.mark.gpu
def test_providers_end_within_one_percent_after_300_steps(capsys):
    runs = train_with_both_providers("--steps", "300")
    ours, stock = (reported(run, "mean loss of the last 50") for run in runs)
    with capsys.disabled():
        print(f"\nmean loss of the last 50 steps: turbofan {ours:.4f}, stock {stock:.4f}")
    assert "bfloat16" in runs[0].stdout
    assert ours < 0.5 * reported(runs[0], "first loss")
    assert ours == pytest.approx(stock, rel=0.01)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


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


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--seed", "-1"]])
def test_out_of_range_option_is_named(example, monkeypatch, capsys, arguments):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    with pytest.raises(SystemExit):
        example["main"]()
    assert f"error: {arguments[0]} must be" in capsys.readouterr().err
