"""What must happen when a row's target is gone: a function for each row, in a process of its own.

Without its target a repair is not applied, so its check also shows that the fault is still there upstream.
When such a check fails in a new release, give the row that release as its `before`.
"""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.flop_counter import FlopCounterMode

import turbofan
from tests.hf import models as hf
from tests.megatron import models as mc
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan._compat.torch import may_have_gradient_hook
from turbofan._tracing import can_wait_for
from turbofan.megatron import TurboFloat8LocalSpecProvider, gpt_spec, install, layer_spec

SMALL = {"num_layers": 1, "kv_channels": 16}


def refused(row):
    """Dynamo raises its own error, with ours as the text."""
    return pytest.raises(Exception, match=re.escape(row.targets[0]))


def any_row(row):
    x = torch.randn(3, 8)
    torch.testing.assert_close(turbofan.rmsnorm(x, torch.ones(8)), torch.rms_norm(x, [8], eps=1e-6))
    with refused(row):
        row.require()


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def qkv():
    return [torch.randn(1, 6, 2, 16, requires_grad=True) for _ in range(3)]


def gpt(provider=None, dtype=torch.float32, **settings):
    return mc.make_model(lambda config: gpt_spec(config, provider), mc.make_config(dtype, **SMALL | settings))


def on_megatron(check):
    return mc.megatron_running("cpu")(check)


def sharded(*shape):
    return DTensor.from_local(torch.ones(shape), init_device_mesh("cpu", (1,)), [Shard(0)])


# ---- torch


def assert_outside_graphs(function, x):
    graphs = []
    found = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert torch.equal(found, function(x))
    assert not any("turbofan" in graph.code for graph in graphs)


def runs_eagerly(row):
    x, weight = torch.randn(3, 8), torch.ones(8)

    def norm(x):
        return turbofan.rmsnorm(x + 1, weight)

    assert_outside_graphs(norm, x)
    torch.compiler.reset()
    with refused(row):
        compiled(norm, fullgraph=True)(x)


cache_key = side_effect = forward_tag = joint_graph = partitioner = runs_eagerly


def schema(row):
    runs_eagerly(row)
    wrong_type(row)
    with refused(row), FlopCounterMode(display=False):
        turbofan.flash_attn_func(*qkv())


def wrong_type(row):
    with pytest.raises(RuntimeError, match="for argument 'weight'"):
        turbofan.rmsnorm(torch.ones(2), "no tensor")


def is_fake(row):
    assert can_wait_for(torch.ones(1))
    assert not can_wait_for(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(1)))


def proxy_mode(row):
    assert not can_wait_for(torch.ones(1))


@on_megatron
def version(row):
    block, x, mask = gpt(num_layers=2).decoder, torch.randn(6, 1, 64), mc.causal_mask(6)
    first, second = block.layers
    expected = block.final_layernorm(second(first(x, mask)[0], mask.mT)[0])
    first.register_forward_hook(lambda _, __, out: (mask.copy_(mask.mT.clone()), out)[1])
    torch.testing.assert_close(block(x, mask), expected)


@on_megatron
def foreach_zero(row):
    model = gpt(TurboFloat8LocalSpecProvider("delayed"))
    mc.forward_and_backward(model)
    history = model.decoder.layers[0].mlp.linear_fc1.amax_history
    assert history[2, 0] != 0
    torch.optim.SGD(model.parameters()).step()
    assert history[2, 0] == 0


def packed_batch():
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32)
    return {
        "input_ids": torch.ones(1, 6, dtype=torch.long),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }


def assert_async(row):
    model = hf.build("llama", "turbofan")
    model(**packed_batch())
    with refused(row), mock.patch("turbofan.hf._offsets.can_wait_for", return_value=False):
        model(**packed_batch())


def tree_map_only(row):
    with refused(row):
        torch.add(turbofan.hf.make_mask(1, 4, 4), 1)


@on_megatron
def convert(row):
    gpt(TurboFloat8LocalSpecProvider("tensorwise"))
    with refused(row):
        gpt(TurboFloat8LocalSpecProvider("delayed"))


def load_state(row):
    norm = turbofan.nn.GemmaRMSNorm(4)
    norm.load_state_dict({"weight": torch.ones(4)})
    assert norm.weight.tolist() == [1] * 4
    with refused(row):
        turbofan.nn.SelfAttention(8, 2)


def parameters(row):
    with pytest.warns(UserWarning, match=re.escape(row.targets[0])):
        assert turbofan.hf.replace_norms(torch.nn.Sequential(torch.nn.LayerNorm(4))).keys() == {"0"}


buffers = submodules = parameters


@on_megatron
def does_not_fuse_the_add(row):
    model = gpt(**mc.RMS | mc.SWIGLU)
    with (
        mock.patch("turbofan.megatron._norm.add_rmsnorm", side_effect=AssertionError),
        mock.patch("turbofan.megatron._layer.layer_tail", side_effect=AssertionError),
    ):
        found = mc.logits_and_gradients(model)
    stock = mc.make_model(mc.stock_spec, model.config)
    torch.testing.assert_close(found, mc.logits_and_gradients(stock), rtol=1e-3, atol=1e-4)


global_hooks = hooks = layer_halves = fsdp_mark = does_not_fuse_the_add


@on_megatron
def lowerings(row):
    def reduce(x):
        return turbofan.allreduce_residual_rmsnorm(x, None, torch.ones(8), dist.group.WORLD)

    reduce(torch.ones(2, 8))
    with refused(row), torch.compiler.set_stance("default"):
        compiled(reduce)(torch.ones(2, 8))


def traced_code(row):
    from turbofan.hf._layer import may_own_markers

    layer = torch.nn.Identity()
    assert may_own_markers(layer, False)
    with refused(row):
        compiled(lambda x: x + may_own_markers(layer, False))(torch.ones(1))


class Asking(torch.nn.Module):
    def forward(self, x, output_attentions=False):
        return x + turbofan.hf._layer.is_recorded(self)


def traced_frame(row):
    assert Asking()(torch.zeros(1), output_attentions=True) == 1
    with refused(row):
        compiled(Asking())(torch.zeros(1), output_attentions=True)


@on_megatron
def group_ranks(row):
    turbofan.allreduce_residual_rmsnorm(torch.ones(2, 8), None, torch.ones(8), (0,))
    with refused(row):
        turbofan.allreduce_residual_rmsnorm(torch.ones(2, 8), None, torch.ones(8), (0, 1))


@on_megatron
def symmetric_memory(row):
    with refused(row), mock.patch("torch.cuda.is_available", return_value=True):
        turbofan.enable_peer_memory(dist.ProcessGroup(0, 2), 1024)  # rank 0 of 2, with no transport


@on_megatron
def no_modes(row):
    with refused(row):
        turbofan.scaled_softmax(sharded(2, 4))


@on_megatron
def dtensor_key(row):
    with torch.compiler.set_stance("default"):
        assert_outside_graphs(turbofan.scaled_softmax, sharded(2, 4))


# ---- transformers


@torch.no_grad()
def collector(row):
    inputs = hf.batch("none", "cpu") | {"output_attentions": True}
    ours, eager = (hf.build("gpt2", kind, n_layer=1)(**inputs).attentions for kind in ("turbofan", "eager"))
    assert len(ours) > 0
    torch.testing.assert_close(ours, eager)


def capturing_hook(row):
    from transformers.utils.output_capturing import _active_collector

    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda *_: None)
    _active_collector.set({"attentions": []})
    assert compiled(lambda x: x + turbofan.hf._layer.is_recorded(layer))(torch.zeros(1)) == 1


# ---- Megatron's faults


@on_megatron
def mla_quantized_tensor(row):
    with pytest.raises(TypeError, match="isinstance"):
        mc.forward_and_backward(gpt(**mc.MLA))


mla_has_engine = mla_quantized_tensor


def mtp_inference_linear(row):
    from megatron.core.transformer.multi_token_prediction import is_inference_column_parallel_linear

    with pytest.raises(TypeError, match="isinstance"):
        is_inference_column_parallel_linear(None)


EXPERTS = mc.MOE | {"moe_layer_freq": 1, "moe_shared_expert_intermediate_size": None}


def router_gemm(row):
    from megatron.core.transformer.moe import moe_utils

    assert not hasattr(moe_utils, "te_general_gemm")


def bert_engine_version(row):
    from megatron.core.models.bert.bert_model import is_te_min_version

    with pytest.raises(TypeError):
        is_te_min_version("1.10.0")


def recomputed_fp8_state(row):
    from megatron.core.tensor_parallel import CheckpointWithoutOutput

    no_gpu = mock.patch("megatron.core.tensor_parallel.random._get_cuda_rng_state")
    with no_gpu, pytest.raises(NameError, match="FP8GlobalStateManager"):
        CheckpointWithoutOutput(fp8=False).checkpoint(torch.sin, torch.ones(1, requires_grad=True))


@contextlib.contextmanager
def new_optimizer():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    with mc.megatron_running("cpu"), cuda_on_cpu():
        model, options = gpt(dtype=torch.bfloat16, **mc.RMS), {"use_distributed_optimizer": True}
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)
        config = OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16, **options)
        yield get_megatron_optimizer(config, [wrapped]).chained_optimizers[0]


def unstepped_optimizer(row):
    with new_optimizer() as optimizer, pytest.raises(AssertionError):
        optimizer.state_dict()


def shared_step(row):
    with new_optimizer() as optimizer, refused(row):
        optimizer.state_dict()  # with which resuming begins


lost_step = shared_step


def load_checkpoint(row):
    with new_optimizer() as optimizer, refused(row):
        optimizer.load_state_dict(optimizer.state_dict())


checkpoint_tools = load_checkpoint


@on_megatron
def group_warning(row):
    from megatron.core.tensor_parallel import layers

    find = layers.get_tensor_model_parallel_group_if_none
    with torch.compiler.set_stance("default"), pytest.raises(Exception, match="warn"):
        compiled(lambda x: x + find(None).size(), fullgraph=True)(torch.ones(1))


@on_megatron
def exchanges(row):
    attention, x = mc.make_attention(), torch.randn(6, 1, 2, 16)
    with torch.compiler.set_stance("default"):
        compiled(attention, fullgraph=True)(x, x, x, None)
        attention.config.tensor_model_parallel_size = 2
        attention(x, x, x, None)
        with refused(row):
            compiled(attention)(x, x, x, None)


@on_megatron
def lone_ranks_sum(row):
    config = mc.make_config(**SMALL | EXPERTS | {"add_bias_linear": True})
    with pytest.raises(RuntimeError, match=r"view.*inplace"):
        mc.forward_and_backward(mc.make_model(mc.stock_spec, config))


@on_megatron
def experts_bias(row):
    config = mc.make_config(**EXPERTS | {"add_bias_linear": True})
    gpt_spec(config)
    config.sequence_parallel = True
    with refused(row):
        gpt_spec(config)


@on_megatron
def recomputed_bias(row):
    from megatron.core.tensor_parallel import checkpoint

    bias = torch.nn.Parameter(torch.ones(1))
    checkpoint(lambda x: (x + 1, bias), False, torch.ones(1, requires_grad=True))
    assert not bias.is_leaf


@on_megatron
def averaged_gradient(row):
    from turbofan.megatron._latent import SplitLatentAttention

    config = mc.make_config(**SMALL | mc.MLA)
    spec = gpt_spec(config)
    spec.layer_specs[0].submodules.self_attention.module = SplitLatentAttention
    with refused(row):
        mc.make_model(lambda _: spec, config)


@on_megatron
def product(row):
    with refused(row):
        gpt(TurboFloat8LocalSpecProvider())


@on_megatron
def recomputed_attention(row):
    model, calls = gpt(recompute_granularity="selective"), []
    model.decoder.layers[0].self_attention.core_attention.register_forward_hook(lambda *_: calls.append(1))
    mc.forward_and_backward(model)
    assert len(calls) == 2


def engines_provider(row):
    with refused(row):
        install()


layer_being_built = engines_provider


@on_megatron
def launchers_mtp_spec(row):
    run = SimpleNamespace(transformer=mc.make_config())
    layer_spec(run)
    run.transformer.mtp_num_layers = 1
    with refused(row):
        layer_spec(run)


def gradient_hooks(row):
    assert may_have_gradient_hook(torch.ones(1, requires_grad=True))
