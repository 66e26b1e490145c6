"""What must happen when the target of a linear layer's row is gone."""

import torch

from tests.compat.without import on_megatron, refused
from tests.megatron.chains import Block, assert_near, in_ddp, step
from tests.quantize import test_history
from turbofan.megatron._chain import can_chain


@on_megatron
def added_marks(row):
    fused = in_ddp(Block("none", gradient_accumulation_fusion=True))
    assert_near(step(fused), step(in_ddp(Block("stock"))), 1e-5)
    assert not fused.module.fc1.weight.grad_added_to_main_grad


@on_megatron
def finished_gradients(row):
    block = Block("tensorwise")
    block.set_is_first_microbatch()
    assert block.fc1._keeper_of(block.fc1.weight) is None


@on_megatron
def gathered_parameters(row):
    layer = Block("none").fc1
    assert can_chain(layer)
    layer.register_forward_pre_hook(lambda *_: None)
    assert not can_chain(layer)


@on_megatron
def functional_collectives(row):
    assert Block("none")(torch.ones(2, 1, 64), torch.ones(2, 1, 96))[0].isfinite().all()
    with refused(row):
        Block("none", tensor_model_parallel_size=2)


def node_numbers(row):
    test_history.test_a_pipeline_of_one_x_that_has_changed_size_recomputes_alike("cpu", 4, 4, True)
