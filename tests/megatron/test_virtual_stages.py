"""Virtual pipeline stages under `install()`, in Megatron's interleaved schedule, against the stock model."""

from functools import partial

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func

from tests.megatron import models
from tests.megatron.test_parallel import FUSIONS, LENGTH, PP, QWEN, batch, name_in_whole
from tests.support.cuda_on_cpu import cuda_on_cpu

STAGES, MICROBATCHES = 2, 4
SIZES = PP | {"virtual_pipeline_model_parallel_size": STAGES}
SETTINGS = QWEN | {"num_layers": 4}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def make_stage(config, whole, stage):
    place = {"ignore_virtual": False, "vp_stage": stage}
    model = models.make_model(
        partial(gpt_layer_specs.get_gpt_decoder_block_spec, use_transformer_engine=True, vp_stage=stage),
        config,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        parallel_output=True,
        vp_stage=stage,
    )
    for name, weight in model.named_parameters():
        weight.detach().copy_(whole.get_parameter(name_in_whole(model, name)))
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def errors_of_two_steps(dtype, settings):
    """Of each gradient. The weights halve between the steps, so one that was kept would show."""
    tokens, dy, mask = batch([])
    labels, dy, errors = tokens.roll(-1, 1), dy[..., 0].abs(), {}

    def forward_step(_, model):
        return model(tokens, None, mask, labels=labels), lambda losses: ((losses * dy).sum(), {})

    with models.megatron_on_group("cpu"):
        whole, gradients = (
            models.roughen(models.make_model(models.stock_spec, models.make_config(**SETTINGS))),
            [],
        )
        for factor in (0.5, 2):
            whole(tokens, None, mask, labels=labels).backward(dy)
            gradients.append({name: weight.grad for name, weight in whole.named_parameters()})
            whole.zero_grad()
            scale_matrices(whole, factor)

        models.regroup(**SIZES)
        with models.installed():
            config = models.make_config(dtype, **SETTINGS | SIZES | FUSIONS | settings, pipeline_dtype=dtype)
            config.finalize_model_grads_func = finalize_model_grads
            stages = [make_stage(config, whole, stage) for stage in range(STAGES)]
            for step, expected in enumerate(gradients):
                with cuda_on_cpu():
                    get_forward_backward_func()(
                        forward_step_func=forward_step,
                        data_iterator=[None] * STAGES,
                        model=stages,
                        num_microbatches=MICROBATCHES,
                        seq_length=LENGTH,
                        micro_batch_size=models.BATCH,
                    )
                for stage in stages:
                    for name, weight in stage.module.named_parameters():
                        name = name_in_whole(stage.module, name)
                        errors[step, name] = models.relative_error(weight.main_grad, expected[name])
                    stage.zero_grad_buffer()
                    scale_matrices(stage, 0.5)
    return errors, {(step, name) for step, expected in enumerate(gradients) for name in expected}


def scale_matrices(model, factor):
    for weight in model.parameters():
        weight.data.mul_(factor if weight.dim() == 2 else 1)


@models.needs_install
@pytest.mark.parametrize(
    ("dtype", "settings", "allowed"),
    [
        pytest.param(torch.float32, {}, 2e-5, id="fp32"),
        pytest.param(
            torch.bfloat16, {"fp8": "e4m3", "fp8_recipe": "tensorwise"} | RECOMPUTE, 0.2, id="FP8, recomputed"
        ),
    ],
)
def test_interleaved_stages_match_stock(ranks, dtype, settings, allowed):
    settings = settings | {"transformer_impl": "transformer_engine", "batch_p2p_comm": False}
    (first, everything), (second, _) = ranks(2, "cpu").run(errors_of_two_steps, dtype, settings)
    assert first.keys() | second.keys() == everything
    assert {name: error for name, error in [*first.items(), *second.items()] if not error < allowed} == {}
