"""Flags that Megatron leaves to Transformer Engine take effect under the command, and are right."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")
pytest.importorskip("megatron.training", reason="this megatron-core has no launcher")

import torch
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets
from megatron.core.pipeline_parallel import schedules
from megatron.training import training

from tests.megatron.launcher import STOCK, TINY, Launch, launch
from tests.megatron.models import needs_install

pytestmark = [pytest.mark.programs, needs_install]

MOE = f"""{TINY} --global-batch-size 2 --train-iters 3 --untie-embeddings-and-output-weights --num-experts 4
    --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3
    --moe-token-dispatcher-type alltoall --moe-router-dtype fp32"""
EVALUATED = "--eval-iters 1 --eval-interval 1"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@contextmanager
def last_step():
    """A probe: the operators that the last step called, and the model's modules and weights after it."""
    found, step = {}, training.train_step

    def spy(forward_step, batches, model, *args, **kwargs):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = step(forward_step, batches, model, *args, **kwargs)
        calls = Counter(event.name() for event in profile.profiler.kineto_results.events())
        weights = dict(model[0].named_parameters())
        found["calls"] = Counter({name.removeprefix("turbofan::"): count for name, count in calls.items()})
        found["shapes"] = {name: tuple(weight.shape) for name, weight in weights.items()}
        found["accumulated"] = {name for name, weight in weights.items() if weight.grad_added_to_main_grad}
        found["recipes"] = {
            name: getattr(getattr(module, "precision", module), "recipe", None)
            for name, module in model[0].named_modules()
            if name.rpartition(".")[2].startswith("linear_")
        }
        return result

    with mock.patch.object(training, "train_step", spy):
        yield found


def test_fusions_run_and_follow_stock_megatron(device, tmp_path):
    fused = """--moe-permute-fusion --moe-router-fusion --moe-grouped-gemm --cross-entropy-loss-fusion
        --cross-entropy-fusion-impl te --transformer-impl transformer_engine"""
    unfused = "--no-gradient-accumulation-fusion --no-moe-grouped-gemm"
    load = f"--load {tmp_path} --ckpt-step 1 --no-load-optim --no-load-rng {EVALUATED}"
    launch(Launch(f"{MOE} {STOCK} --save {tmp_path} --exit-interval 1", door=False))
    ours, plain, stock = launch(
        Launch(f"{MOE} {fused} --expert-model-parallel-size 2 {load}", 2, device, probe=last_step),
        Launch(f"{MOE} {unfused} {load}", 1, device, probe=last_step),
        Launch(f"{MOE} {STOCK} {load}", door=False, probe=last_step),
    )
    for run in (ours, plain):
        assert list(run.validation_losses) == [2, 3]
        assert run.validation_losses == pytest.approx(stock.validation_losses, rel=2e-3)
        for metric, tolerance in {"lm loss": 2e-3, "load_balancing_loss": 0.02, "grad norm": 0.03}.items():
            assert list(run.logged(metric)) == [2, 3]
            assert run.logged(metric) == pytest.approx(stock.logged(metric), rel=tolerance)

    found, unfused_calls = ours.probes[0], stock.probes[0]["calls"]
    for operator, replaced in {
        "_megatron_rope": "aten::neg",
        "_permute": "aten::argsort",
        "_balanced_route": "aten::topk",
        "_head_loss": "_VocabParallelCrossEntropy",
        "_run_experts": "aten::silu",
    }.items():
        assert found["calls"][operator], operator
        assert unfused_calls[replaced], replaced
        assert not found["calls"][replaced], replaced

    matrices = {name for name, shape in found["shapes"].items() if len(shape) > 1 and "router" not in name}
    assert found["accumulated"] == matrices
    assert not plain.probes[0]["accumulated"]
    stack = "module.module.decoder.layers.0.mlp.experts.linear_fc1.weight"
    assert found["shapes"][stack] == (2, 256, 128)
    assert stack not in plain.probes[0]["shapes"]


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_fp8_with_experts_and_full_recompute(device, recipe):
    flags = f"{MOE} --fp8-format hybrid --fp8-recipe {recipe} --moe-grouped-gemm"
    kept, recomputed = launch(
        Launch(flags, device=device, probe=last_step),
        Launch(f"{flags} {RECOMPUTED}", device=device, probe=last_step),
        together=True,
    )
    recipes = recomputed.probes[0]["recipes"]
    assert any("experts" in name for name in recipes)
    assert set(recipes.values()) == {recipe}
    once, twice = (run.probes[0]["calls"]["_balanced_route"] for run in (kept, recomputed))
    assert twice == 2 * once > 0
    assert kept.losses[3] < kept.losses[1] - 0.3
    for metric in ("lm loss", "grad norm"):
        assert recomputed.logged(metric) == pytest.approx(
            kept.logged(metric), rel=0 if device == "cpu" else 0.02
        )


def test_first_and_last_layers_stay_in_bf16_over_all_stages(device):
    flags = f"{MOE} --num-layers 4 --pipeline-model-parallel-size 2 --moe-grouped-gemm --train-iters 2"
    fp8 = "--fp8-format hybrid --fp8-recipe tensorwise --first-last-layers-bf16"
    mixed, bf16 = launch(
        Launch(
            f"{flags} {fp8} --num-layers-at-start-in-bf16 1 --num-layers-at-end-in-bf16 1",
            2,
            device,
            probe=last_step,
        ),
        Launch(flags, 2, device),
        together=True,
    )
    by_layer = [
        {recipe for name, recipe in stage["recipes"].items() if f".layers.{layer}." in name}
        for stage in mixed.probes
        for layer in range(2)
    ]
    assert by_layer == [{None}, {"tensorwise"}, {"tensorwise"}, {None}]
    assert mixed.losses != bf16.losses
    assert mixed.losses == pytest.approx(bf16.losses, rel=0.01)


@contextmanager
def overlaps():
    """A probe: how many collectives of DistributedDataParallel began inside a pass, forward or backward."""
    found, depth = Counter(), []

    def counting(method):
        stock = getattr(Buckets, method)

        def spy(*args, **kwargs):
            found[method] += bool(depth)
            return stock(*args, **kwargs)

        return mock.patch.object(Buckets, method, spy)

    def inside(name):
        stock = getattr(schedules, name)

        def spy(*args, **kwargs):
            depth.append(name)
            result = stock(*args, **kwargs)
            depth.pop()
            return result

        return mock.patch.object(schedules, name, spy)

    with (
        counting("start_grad_sync"),
        counting("start_param_sync"),
        inside("forward_step"),
        inside("backward_step"),
    ):
        yield found


@pytest.mark.parametrize("precision", ["", "--fp8-format hybrid"], ids=["bf16", "fp8"])
def test_overlap_and_evaluation_change_no_loss(device, precision):
    """Without clipping, whose norm is summed bucket by bucket. Each weight has a bucket to wait for."""
    flags = f"""{MOE} {precision} --moe-grouped-gemm --expert-model-parallel-size 1 --qk-layernorm
        --clip-grad 0 --moe-shared-expert-intermediate-size 128 --moe-layer-freq [0,1]
        --global-batch-size 4 --train-iters 4"""
    overlapping = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 1"
    plain, overlapped = launch(
        Launch(flags, 2, device, probe=overlaps),
        Launch(f"{flags} {overlapping} --eval-iters 1 --eval-interval 2", 2, device, probe=overlaps),
        together=True,
    )
    assert plain.probes[0].total() == 0
    assert min(overlapped.probes[0][method] for method in ("start_grad_sync", "start_param_sync")) > 10
    assert list(overlapped.validation_losses) == [2, 4]
    assert list(plain.losses) == [1, 2, 3, 4]
    assert overlapped.losses == pytest.approx(plain.losses, rel=0 if device == "cpu" else 2e-3)
