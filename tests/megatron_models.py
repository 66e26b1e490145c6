"""Small Megatron GPTs for the tests. Run as a script, it is one rank of the tensor-parallel test."""

import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention

from turbofan.megatron import allow_cpu, gpt_spec

BATCH, SEQUENCE, VOCABULARY = 2, 70, 64


@contextmanager
def megatron_running(device, store=None, rank=0, world_size=1):
    """Megatron's global state, built afresh, so that nothing made for one device meets the other."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        "gloo",
        store=store or dist.HashStore(),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(minutes=2),
    )
    try:
        # The stance spares the tests from compiling Megatron's small fused functions.
        with allow_cpu(force=device == "cpu"), torch.compiler.set_stance("force_eager"):
            parallel_state.initialize_model_parallel()
            if device == "cuda":
                tensor_parallel.model_parallel_cuda_manual_seed(0)
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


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


def make_model(make_spec, config, device="cpu"):
    torch.manual_seed(0)
    model = GPTModel(
        config,
        make_spec(config),
        vocab_size=VOCABULARY,
        max_sequence_length=SEQUENCE,
        position_embedding_type="rope",
        parallel_output=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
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
    return {"logits": logits} | {name: weight.grad for name, weight in model.named_parameters()}


def run_tensor_parallel_rank(rank, folder):
    """Saves `{sequence_parallel: {name: (ours, the same share of the unsplit stock result)}}`."""
    settings = {"num_query_groups": 2, "qk_layernorm": True}
    results = {}
    with megatron_running("cpu", dist.FileStore(str(folder / "store"), 2), rank, world_size=2):
        whole = roughen(make_model(stock_spec, make_config(**settings)))
        expected = logits_and_gradients(whole)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)

        def share(tensor, weight):
            is_split = tensor.shape != weight.shape
            return tensor.chunk(2, weight.partition_dim)[rank] if is_split else tensor

        for sequence_parallel in (False, True):
            config = make_config(
                **settings, tensor_model_parallel_size=2, sequence_parallel=sequence_parallel
            )
            model = make_model(gpt_spec, config)
            for name, weight in model.named_parameters():
                weight.detach().copy_(share(whole.get_parameter(name).detach(), weight))
            wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
            logits = forward_and_backward(wrapped)
            finalize_model_grads([wrapped])
            results[sequence_parallel] = {"logits": (logits, expected["logits"])} | {
                name: (weight.main_grad.clone(), share(expected[name], weight))
                for name, weight in model.named_parameters()
            }
    torch.save(results, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    run_tensor_parallel_rank(int(sys.argv[1]), Path(sys.argv[2]))
