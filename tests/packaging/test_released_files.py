"""What users stored with a release opens whole."""

import tarfile

import pytest
import torch

from tests import ROOT

pytest.importorskip("megatron.core")

from tests.megatron import models as megatron_models
from tests.megatron.models import by_expert, relative_error
from tests.packaging.released_files import EXPERTS, FORMATS, RELEASE, RUNS, Run, dequantized, quantized
from tests.support.cuda_on_cpu import cuda_on_cpu

on_cpu = megatron_models.on_cpu

# Turbofan 0.1.0 wrote both, over these releases of megatron-core.
ARCHIVE = f"turbofan-0.1.0-megatron-{'0.21' if RELEASE >= (0, 21) else '0.16'}.tar.xz"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests" / "data" / ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def bits(tensors):
    return [(t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for t in tensors]


def test_quantized_tensors_keep_their_meaning(released, device):
    stored = torch.load(released / "quantized.pt", device)
    assert len(stored["rows"]) == 21
    for (options, results, meaning), (_, again, _) in zip(
        stored["rows"], quantized(stored["x"]), strict=True
    ):
        assert bits(dequantized(options, results)) == bits(meaning), options
        assert bits(again) == bits(results), options


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_goes_on(on_cpu, released, name, format):
    def flat(named):
        return by_expert(named, EXPERTS["num_moe_experts"])

    expected = torch.load(released / name / f"{format}.pt")
    saved = flat(expected["saved"])
    with cuda_on_cpu():
        run = Run(name, format)
        run.load(released / name / format)
        torch.testing.assert_close(flat(run.contents()), saved, rtol=0, atol=0)
        logits, stepped = run.step(), run.weights()

    # Last bits differ between processors, and a quantiser turns a last bit into a step.
    allowed = 0.15 if RUNS[name][1] else 0.03
    assert relative_error(logits, expected["logits"]) < allowed
    assert len(stepped) == len(list(run.gpt.parameters()))
    moves = [
        torch.cat([after[key] - saved[key] for key in flat(stepped)])
        for after in map(flat, (stepped, expected["stepped"]))
    ]
    assert relative_error(*moves) < allowed
