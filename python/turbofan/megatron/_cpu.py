"""Lets Megatron, which assumes a GPU, run on the CPU."""

from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from megatron.core.models.common.embeddings import rotary_pos_embedding, yarn_rotary_pos_embedding
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils

from ._context_parallel import ContextGroup
from ._repairs import without_engines_fp8_state


def allow_cpu(*, force: bool = False) -> AbstractContextManager[object]:
    """Patch the places where Megatron asks for a GPU. Call it before building the model.

    Where there is a GPU it does nothing, unless `force` is set. The patches hold for the whole process from
    the call on; used as `with allow_cpu(): ...`, they are undone at the end of the block.
    """
    undo = ExitStack()
    if torch.cuda.is_available() and not force:
        return undo

    def patch(owner: object, name: str, replacement: object) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    # Megatron allocates with device=torch.cuda.current_device().
    patch(torch.cuda, "current_device", lambda: "cpu")
    # Not torch.cpu's own functions: torch.compile fails if it meets one function under two names.
    patch(torch.cuda, "current_stream", lambda device=None: torch.cpu.current_stream())
    # Older releases wait for the GPU before they write a distributed checkpoint.
    patch(torch.cuda, "synchronize", lambda device=None: None)
    # Random numbers come from torch's CPU generator, which Megatron's recompute saves by itself.
    patch(megatron_random.CudaRNGStatesTracker, "fork", lambda *args, **kwargs: nullcontext())
    patch(megatron_random, "_get_cuda_rng_state", lambda *args, **kwargs: None)
    patch(megatron_random, "_set_cuda_rng_state", lambda *args, **kwargs: None)
    # Where Transformer Engine is installed, routers and recomputed norms call it.
    patch(moe_utils, "te_general_gemm", None)
    checkpoint = megatron_random.CheckpointWithoutOutput
    patch(checkpoint, "__init__", without_engines_fp8_state(checkpoint.__init__))
    # Megatron's own pins memory.
    for module in (rotary_pos_embedding, yarn_rotary_pos_embedding):
        if hasattr(module, "get_pos_emb_on_this_cp_rank"):
            patch(module, "get_pos_emb_on_this_cp_rank", _angles_of_this_rank)
    # Newer releases key their cache of rotary angles by CUDA device.
    if hasattr(rotary_pos_embedding.RotaryEmbedding, "_get_cached_emb"):
        patch(rotary_pos_embedding.RotaryEmbedding, "_get_cached_emb", _uncached_rotary_angles)
    return undo


def _uncached_rotary_angles(
    rotary: rotary_pos_embedding.RotaryEmbedding,
    max_seq_len: int,
    offset: int,
    packed_seq: bool,
    cp_group: torch.distributed.ProcessGroup | None,
) -> tuple[torch.Tensor, float]:
    group = rotary.cp_group if cp_group is None else cp_group
    angles, scale = rotary._get_emb_and_scale(max_seq_len, offset)
    if group is not None and group.size() > 1 and not packed_seq:
        angles = _angles_of_this_rank(angles, 0, group)
    return angles, scale


def _angles_of_this_rank(
    pos_emb: torch.Tensor, seq_dim: int, cp_group: torch.distributed.ProcessGroup
) -> torch.Tensor:
    spans = ContextGroup(cp_group, None, "zigzag").spans(pos_emb.shape[seq_dim] // cp_group.size())
    return torch.cat([pos_emb.narrow(seq_dim, start, end - start) for start, end in spans], seq_dim)
