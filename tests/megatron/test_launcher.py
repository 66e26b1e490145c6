"""`torchrun ... -m turbofan.megatron SCRIPT FLAGS`, and `--spec turbofan.megatron layer_spec` without it."""

import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")
pytest.importorskip("megatron.training", reason="this megatron-core has no launcher")

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.training import training

from tests import ROOT
from tests.megatron.launcher import PRETRAIN, TINY, Launch, Result, launch
from tests.megatron.models import needs_install

pytestmark = pytest.mark.programs

# As the first release's manual had them.
SPEC = """--spec turbofan.megatron layer_spec --transformer-impl local
    --no-gradient-accumulation-fusion --no-rope-fusion"""
LLAMA = "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"
QWEN3_MOE = f"""{LLAMA} --qk-layernorm --kv-channels 128 --num-experts 8 --moe-router-topk 2
    --moe-ffn-hidden-size 384 --moe-router-dtype fp32 --moe-aux-loss-coeff 1e-3"""


@contextmanager
def first_model():
    """A probe: each module's class and each weight, by name, as they were before training."""
    found, train = {}, training.train

    def spy(forward_step, model, *args, **kwargs):
        found["classes"] = {name: type(module).__name__ for name, module in model[0].named_modules()}
        found["weights"] = {name: w.detach().float().cpu() for name, w in model[0].named_parameters()}
        return train(forward_step, model, *args, **kwargs)

    with mock.patch.object(training, "train", spy):
        yield found


@pytest.mark.parametrize("model", [LLAMA, QWEN3_MOE], ids=["llama", "qwen3_moe"])
def test_layer_spec_trains_saves_and_resumes(device, model, tmp_path):
    flags = f"{SPEC} {TINY} {model} --train-iters 6 --save-interval 3"
    first, second = launch(
        Launch(f"{flags} --save {tmp_path}", device=device, door=False, probe=first_model),
        Launch(f"{flags} --load {tmp_path} --ckpt-step 3", device=device, door=False),
    )
    assert "TurboLocalAttention" in first.probes[0]["classes"].values()
    losses, resumed = first.losses, second.losses
    assert list(losses) == [1, 2, 3, 4, 5, 6]
    assert losses[6] < 0.95 * losses[1]

    second_half = {step: losses[step] for step in (4, 5, 6)}
    tolerance = 0 if device == "cpu" else 0.02
    if version("megatron-core").startswith("0.19."):
        # It logs a run's second step as the mean of its first two.
        mean = (losses[4] + second_half.pop(5)) / 2
        assert resumed.pop(5) == pytest.approx(mean, rel=tolerance or 1e-6)
    assert resumed == pytest.approx(second_half, rel=tolerance)


@needs_install
def test_the_real_command_gives_the_forked_ranks_losses(tmp_path):
    """Here Megatron's launcher is imported after `install()`, and in the forked ranks before it."""
    flags = f"{TINY} --tensor-model-parallel-size 2 --sequence-parallel"
    torchrun = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = f"-m torch.distributed.run {torchrun} -m turbofan.megatron {PRETRAIN} {flags}"
    process = subprocess.run(
        [sys.executable, *command.split(), "--distributed-backend", "gloo"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    (forked,) = launch(Launch(flags, ranks=2))
    assert list(forked.losses) == [1, 2, 3, 4]
    assert Result([process.stdout], [0], []).losses == forked.losses


@needs_install
def test_the_cpu_has_to_be_asked_for():
    (result,) = launch(Launch(f"{TINY} --distributed-backend nccl"), check=False)
    assert result.codes == [1]
    assert result.log.strip().endswith("pass --distributed-backend gloo.")


@needs_install
def test_on_the_cpu_each_rank_draws_its_own_numbers_and_replays_them(tmp_path):
    flags = f"""{TINY} --tensor-model-parallel-size 2 --num-experts 2 --expert-model-parallel-size 2
        --expert-tensor-parallel-size 1 --sequence-parallel --attention-dropout 0.3 --hidden-dropout 0.3"""
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    first, resumed = launch(
        Launch(f"{flags} --save {tmp_path} --save-interval 2", ranks=2, probe=first_model),
        Launch(f"{flags} {recompute} --load {tmp_path} --ckpt-step 2", ranks=2),
    )
    left, right = (probe["weights"] for probe in first.probes)
    for name, weight in left.items():
        assert torch.equal(weight, right[name]) == ("norm" in name or "router" in name), name
    assert resumed.losses == {step: first.losses[step] for step in (3, 4)}


def test_the_wheels_helper_is_not_built_again():
    with mock.patch("subprocess.run") as make:
        dataset_utils.compile_helpers()
    make.assert_not_called()
