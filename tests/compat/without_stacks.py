"""What must happen when the target of a row of stacked experts is gone."""

from tests.compat.without import on_megatron
from tests.megatron.experts import make_experts


@on_megatron
def buffer_layout(row):
    experts = make_experts("stacked")
    assert experts.is_grouped()
    assert list(dict(experts.named_parameters())) == list(dict(make_experts("stock").named_parameters()))


saved_buckets = saved_buffers = loaded_buffers = saved_states = loaded_states = buffer_layout
reloaded_weights = upcycled_state = formats_by_name = parameter_groups = buffer_layout
