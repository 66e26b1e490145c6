"""Pretrain a GPT under Megatron's own launcher, which reads every flag. Nothing here knows of Turbofan.

    torchrun ...                      examples/pretrain_gpt.py FLAGS    # on Transformer Engine
    torchrun ... -m turbofan.megatron examples/pretrain_gpt.py FLAGS    # on Turbofan

The megatron-core wheel has the launcher (from 0.19 on) but not Megatron-LM's pretrain_gpt.py, whose part this
plays. With --hybrid-layer-pattern it builds a HybridModel, as Megatron-LM's pretrain_hybrid.py does.
"""

import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

if not hasattr(torch.jit, "script"):  # which megatron-core before 0.21 calls as it is imported
    torch.jit.script = lambda function: function

from megatron.core import parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_blend_and_blend_per_split
from torch import Tensor

FIELDS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask")


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> list[GPTDataset]:
    """For training, validation and testing. Every rank reads its own copy, so no batch is broadcast."""
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sample_counts, lambda: True, config).build()


datasets.is_distributed = True  # asks the launcher to call it on every rank


def summed_loss(counts: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The launcher divides by the number of tokens, over all microbatches and ranks."""
    total, tokens = (losses.float() * counts).sum(), counts.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(batches: Iterator[dict[str, Tensor]], model: torch.nn.Module) -> tuple[Tensor, Any]:
    batch = {name: field.cuda(non_blocking=True) for name, field in next(batches).items() if name in FIELDS}
    batch = get_batch_on_this_cp_rank(batch, False, cp_group=parallel_state.get_context_parallel_group())
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch.get("attention_mask"),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
    )
    return losses, partial(summed_loss, batch["loss_mask"])


def embedding_ranks(model: Any, stages: list[int]) -> list[int]:
    """The ranks of a pipeline that hold the embedding: for the input, a tied output or later tokens."""
    tied = stages[-1:] if model.share_embeddings_and_output_weights else []
    return sorted({stages[0], *tied, *get_mtp_ranks(stages, model.transformer)})


def main() -> None:
    # The launcher runs `make` for the data sets' C++ helper. The wheel has that built, and no Makefile.
    if find_spec("megatron.core.datasets.helpers_cpp"):
        dataset_utils.compile_helpers = lambda: None
    args = parse_and_validate_args()
    for flag in ("sft", "fim_data"):
        if getattr(args, flag):
            sys.exit(f"error: --{flag.replace('_', '-')} needs Megatron-LM's own pretrain_gpt.py")
    if args.hybrid_layer_pattern:
        model = argument_utils.hybrid_config_from_args(args)
    else:
        model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if hasattr(global_vars, "set_run_config"):  # 0.19 has none
        global_vars.set_run_config(config)
    holders = partial(embedding_ranks, model)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, get_embedding_ranks=holders)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
