"""Makes the calls that Megatron-LM's pretrain_gpt.py makes for 0.21, where examples/pretrain_gpt.py differs.

Only the first tensor rank of a stage that needs tokens reads data, and every microbatch builds a config.
"""

from functools import partial
from importlib import import_module

import torch
from megatron.core import mpu, utils
from megatron.core.context_parallel import get_batches_on_this_cp_rank
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks, mtp_on_this_rank
from megatron.training import argument_utils, get_args, get_timers, inprocess_restart, pretrain
from megatron.training.arguments import core_transformer_config_from_args, parse_and_validate_args
from megatron.training.datasets import providers
from megatron.training.global_vars import set_run_config
from megatron.training.utils import is_first_or_last_pipeline_stage

# It imports these too, itself or through gpt_builders.py.
for module in (
    "core.datasets.data_schedule",
    "core.models.gpt.experimental_attention_variant_module_specs",
    "core.models.gpt.heterogeneous.heterogeneous_layer_specs",
    "training.distillation.logits_saver",
    "training.yaml_arguments",
):
    import_module(f"megatron.{module}")

FIELDS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
OF_PACKS = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size", "hybrid_cp_group")
stragglers = utils.StragglerDetector()


def read_batch(batches, args, config, chunk):
    predicts = mtp_on_this_rank(
        layout=config.pipeline_model_parallel_layout,
        mtp_num_layers=config.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=chunk,
    )
    if not (predicts or is_first_or_last_pipeline_stage(chunk)):
        return dict.fromkeys(FIELDS)
    group, batch = mpu.get_tensor_model_parallel_group(), {}
    if group.rank() == 0:
        batch = dict.fromkeys(FIELDS + OF_PACKS) | {name: t.cuda() for name, t in next(batches).items()}
    batch = utils.get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=False,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=group,
        cp_size=args.context_parallel_size,
        tp_rank=group.rank(),
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=predicts,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
    return get_batches_on_this_cp_rank(
        utils.flatten_batch_for_packed_sequences(batch),
        boundary_layout=config.attention_cp_layout,
        dynamic_cp=False,
        cp_group=mpu.get_context_parallel_group(),
        sequence_parallel=config.sequence_parallel,
        tp_group=group,
        tp_cp_group=mpu.get_tensor_and_context_parallel_group() if config.sequence_parallel else None,
        tokens_per_sample=args.seq_length,
    ).get_batch(config.attention_cp_layout)


def summed_loss(counts, losses):
    total, tokens = (losses.view(-1).float() * counts.view(-1)).sum(), counts.sum().int()
    get_rerun_state_machine().validate_result(total, torch.isnan, "the loss is NaN", fatal=True)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(batches, model):
    args = get_args()
    config = core_transformer_config_from_args(args)
    get_timers()("batch-generator", log_level=2).start()
    with stragglers(bdata=True):
        batch = read_batch(batches, args, config, utils.get_attr_wrapped_model(model, "vp_stage"))
    get_timers()("batch-generator").stop()
    *inputs, labels, counts = map(batch.get, FIELDS)
    with stragglers:
        losses = model(*inputs, labels=labels, loss_mask=counts, packed_seq_params=None, padding_mask=None)
    return losses, partial(summed_loss, counts)


def datasets(sample_counts, vp_stage=None):
    return providers.build_gpt_datasets(
        sample_counts, vp_stage, built_on_rank=providers.is_dataset_built_on_rank
    )


def embedding_ranks(stages):
    args = get_args()
    tied = [] if args.untie_embeddings_and_output_weights else stages[-1:]
    return sorted({stages[0], *tied, *get_mtp_ranks(stages, core_transformer_config_from_args(args))})


if __name__ == "__main__":
    print("Transformer Engine:", utils.get_te_version())
    datasets.is_distributed = True
    run, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    flags = parse_and_validate_args(args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
    whole = argument_utils.pretrain_cfg_container_from_args(
        flags,
        argument_utils.gpt_config_from_args(flags),
        data_cfg=argument_utils.gpt_data_config_from_args(flags),
    )
    set_run_config(whole)
    kind = ModelType.encoder_or_decoder
    run(whole, datasets, kind, forward_step, store=store, get_embedding_ranks=embedding_ranks)
