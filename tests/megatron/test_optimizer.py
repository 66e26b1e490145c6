"""The distributed optimizer over torch's Adam, without the launcher, which releases before 0.19 lack."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    RMS,
    forward_and_backward,
    make_config,
    make_model,
    writers_of_older_releases,
)
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan.megatron import gpt_spec

on_cpu = megatron_models.on_cpu


class Run:
    def __init__(self):
        gpt = make_model(gpt_spec, make_config(torch.bfloat16, **RMS, num_layers=1, kv_channels=16))
        options = {"use_distributed_optimizer": True}
        self.model = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(**options), gpt)
        settings = OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0, **options)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def train(self, steps):
        for _ in range(steps):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            forward_and_backward(self.model)
            self.model.finish_grad_sync()
            self.optimizer.step()
        return list(self.model.parameters())

    def state(self, is_loading):
        model = self.model.module.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}


def test_a_resumed_run_takes_the_same_steps(on_cpu, tmp_path):
    with cuda_on_cpu():
        first, second = Run(), Run()
        first.train(3)
        with writers_of_older_releases():
            dist_checkpointing.save(first.state(is_loading=False), str(tmp_path))
        loaded = dist_checkpointing.load(second.state(is_loading=True), str(tmp_path))
        second.model.module.load_state_dict(loaded["model"])
        second.optimizer.load_state_dict(loaded["optimizer"])
        torch.testing.assert_close(second.train(2), first.train(2), rtol=0, atol=0)
