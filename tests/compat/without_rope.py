"""What must happen when a row of RoPE's is gone. See without.py."""

from tests.compat.without import gpt, on_megatron
from turbofan.megatron._rope import can_split_qkv


@on_megatron
def yarn_factor(row):
    assert not can_split_qkv(gpt().decoder.layers[0].self_attention, None)
