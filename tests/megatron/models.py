"""Small Megatron GPTs for the tests."""

import functools
import multiprocessing
import os
import queue
import re
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

import turbofan.megatron
from turbofan._compat import Patch
from turbofan._compat.megatron import ENGINES_PROVIDER
from turbofan.megatron import TurboLocalAttention, allow_cpu

BATCH, SEQUENCE, VOCABULARY = 2, 70, 64
CAN_INSTALL = ENGINES_PROVIDER.applies
needs_install = pytest.mark.skipif(not CAN_INSTALL, reason="install() needs megatron-core 0.21")
# Whose parameter names a model has: gpt_spec's, or after install() Transformer Engine's.
NAMINGS = ["local", pytest.param("engine", marks=needs_install)]

RMS = {"normalization": "RMSNorm"}
SWIGLU = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "add_bias_linear": False}
# Every token goes to every expert, so that rounding cannot change the routing.
MOE = (
    RMS
    | SWIGLU
    | {
        "num_moe_experts": 2,
        "moe_router_topk": 2,
        "moe_layer_freq": [0, 1],
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
        "moe_shared_expert_intermediate_size": 64,
    }
)
MLA = (
    RMS
    | SWIGLU
    | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_head_dim": 48,
        "qk_pos_emb_head_dim": 16,
        "v_head_dim": 64,
        "rope_type": "rope",
    }
)
MODELS = {
    "layernorm": {},
    "rmsnorm": RMS | SWIGLU,
    "gqa": RMS | {"num_query_groups": 2, "kv_channels": 128},
    "qk_layernorm": {"qk_layernorm": True},
    "qk_rmsnorm": RMS | {"qk_layernorm": True, "num_query_groups": 1},
    "zero_centered_layernorm": {"layernorm_zero_centered_gamma": True},
    "zero_centered_rmsnorm": RMS | {"layernorm_zero_centered_gamma": True, "qk_layernorm": True},
    "scaled": {"softmax_scale": 0.05, "apply_query_key_layer_scaling": True, "layernorm_epsilon": 1e-2},
    "full_recompute": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
    "selective_recompute": {"recompute_granularity": "selective"},
    "softcap": {"attn_logit_softcapping": 2.0, "apply_query_key_layer_scaling": True},
    "off_by_one": {"softmax_type": "off-by-one"},
    "learnable_sink": {"softmax_type": "learnable"},
    "moe": MOE,
    "mla": MLA,
    # The stock attention takes the values' size from kv_channels.
    "mla_narrow_values": MLA | {"v_head_dim": 32, "kv_channels": 32, "rope_type": "yarn"},
    "output_gate": RMS | {"attention_output_gate": True, "no_rope_freq": [0, 1]},
}


@contextmanager
def megatron_on_group(device="cpu", **sizes):
    """Megatron's global state, built afresh, so that nothing made for one test meets another."""
    groups = dist.distributed_c10d._world.pg_map
    earlier = set(groups)
    try:
        # The stance spares the tests from compiling Megatron's small fused functions.
        with allow_cpu(force=device == "cpu"), torch.compiler.set_stance("force_eager"):
            regroup(**sizes)
            if device == "cuda":
                tensor_parallel.model_parallel_cuda_manual_seed(0)
            yield
        dist.barrier()
    finally:
        parallel_state.destroy_model_parallel()
        MTPLossLoggingHelper.tracker.clear()  # it has the first model's number of layers
        # Older releases leave their groups behind.
        for group in [group for group in groups if group not in earlier]:
            dist.destroy_process_group(group)


def regroup(**sizes):
    """Megatron asks for dozens of groups, each of which has a thread that polls. Equal ones are shared."""
    dist.barrier()  # another rank may still be connecting to the groups that go here
    parallel_state.destroy_model_parallel()
    new_group = functools.cache(dist.new_group)
    with mock.patch.object(dist, "new_group", lambda ranks, **_: new_group(tuple(ranks))):
        parallel_state.initialize_model_parallel(**sizes)


@contextmanager
def megatron_running(device):
    """The same, in a group of this process alone."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with megatron_on_group(device):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def installed(install=turbofan.megatron.install.__wrapped__):
    """Under `turbofan.megatron.install()`, or a part of it, whose patches are then undone."""
    wrap = Patch.wrap
    with ExitStack() as undo:
        with mock.patch.object(Patch, "wrap", lambda row, make, _=None: wrap(row, make, undo)):
            install()
        yield


@contextmanager
def spec_with_names_of(naming):
    with installed() if naming == "engine" else nullcontext():
        yield engine_spec if naming == "engine" else turbofan.megatron.gpt_spec


@pytest.fixture(params=NAMINGS)
def our_spec(request):
    with spec_with_names_of(request.param) as spec:
        yield spec


@pytest.fixture
def on_device(device):
    with megatron_running(device):
        yield device


@pytest.fixture
def on_cpu():
    with megatron_running("cpu"):
        yield


def make_config(dtype=torch.float32, **settings):
    defaults = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "kv_channels": 64,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "init_method_std": 0.15,  # large enough that attention is far from uniform
        "use_cpu_initialization": True,
        "transformer_impl": "local",
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    return kind(**(defaults | settings))


def config_with(setting, value):
    """Sets it after the config's own validation, which for some settings wants Transformer Engine."""
    config = make_config()
    setattr(config, setting, value)
    return config


def make_attention(config=None, mask_type=AttnMaskType.causal, **arguments):
    arguments = {"layer_number": 1, "attention_type": "self"} | arguments
    return TurboLocalAttention(config=config or make_config(), attn_mask_type=mask_type, **arguments)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


class StockLatentAttention(DotProductAttention):
    """The stock attention, less the two arguments of MLA's that it rejects and does not need."""

    def __init__(self, *, k_channels=None, v_channels=None, **arguments):
        super().__init__(**arguments)


def stock_spec(config):
    spec = get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, qk_l2_norm=getattr(config, "qk_l2_norm", False)
    )
    if config.multi_latent_attention:
        for layer in spec.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = StockLatentAttention
    return spec


def engine_spec(config):
    return get_gpt_decoder_block_spec(config, use_transformer_engine=True, qk_l2_norm=config.qk_l2_norm)


def local_name(name):
    for inside, alone in {
        "self_attention.linear_qkv": "input_layernorm",
        "mlp.linear_fc1": "pre_mlp_layernorm",
        "linear_q_up_proj": "q_layernorm",
        "linear_kv_up_proj": "kv_layernorm",
    }.items():
        name = name.replace(f"{inside}.layer_norm_", f"{alone}.")
    return name


def by_expert(named, experts):
    """Flat tensors under the local spec's names. A name may go on after a colon."""
    found = {}
    for name, t in named.items():
        if stack := re.fullmatch(r"(|.*\.experts\.)(linear_fc[12]\.(?:weight|bias)(?::.*)?)", name):
            parts = t.reshape(experts, -1) if t.dim() else t.expand(experts, 1)
            found |= {f"{stack[1]}local_experts.{e}.{stack[2]}": part for e, part in enumerate(parts)}
        else:
            found[local_name(name)] = t.flatten()
    return found


def make_model(make_spec, config, device="cpu", **options):
    torch.manual_seed(0)
    model = GPTModel(
        config,
        make_spec(config),
        vocab_size=VOCABULARY,
        max_sequence_length=SEQUENCE,
        position_embedding_type="rope",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        **{"parallel_output": False} | options,
    )
    return model.to(device, config.params_dtype)


def is_gain(name):
    return name.endswith("layernorm.weight")


@torch.no_grad()
def roughen(model):
    """Move gains and biases off 1 and 0, and round all weights to values that every dtype holds exactly."""
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.1 * torch.randn(weight.shape).to(weight)
        weight.copy_((weight * 128).round() / 128)
    return model


def causal_mask(sq, sk=None, device="cpu"):
    """Megatron's form: True = hidden. The queries are the last of the keys."""
    keys = torch.arange(sk or sq, device=device)
    return (keys > keys[-sq:, None])[None, None]


def forward_and_backward(model, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE), generator=generator).to(device)
    positions = torch.arange(SEQUENCE, device=device).expand(BATCH, -1)
    logits = model(tokens, positions, causal_mask(SEQUENCE, device=device))
    logits.backward((torch.randint(-8, 9, logits.shape, generator=generator) / 64).to(logits))
    return logits.detach()


def logits_and_gradients(model, device="cpu"):
    logits = forward_and_backward(model, device)
    return {"logits": logits} | {local_name(name): weight.grad for name, weight in model.named_parameters()}


@contextmanager
def writers_of_older_releases():
    """They are forked, which a daemonic rank may not do, and report to a server that would outlive it."""
    writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    with ExitStack() as patches:
        if find_spec(writer):
            patches.enter_context(mock.patch.dict(multiprocessing.current_process()._config, daemon=False))
            patches.enter_context(mock.patch(f"{writer}._results_queue", queue.Queue()))
        yield


def copy_through_files(source, target, folder):
    """By way of a distributed checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    with writers_of_older_releases():
        dist_checkpointing.save(source.sharded_state_dict(), str(folder))
    loaded = dist_checkpointing.load(target.sharded_state_dict(), str(folder), strict="raise_all")
    target.load_state_dict(loaded, strict=True)
    return target


def zigzag(whole, dim, group):
    """This context-parallel rank's tokens."""
    chunks = whole.chunk(2 * group.size(), dim)
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], dim)
