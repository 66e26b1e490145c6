"""What must happen when the target of a row of Megatron's CUDA graphs is gone."""

from tests.compat.without import gpt, on_megatron, refused
from tests.megatron.models import forward_and_backward


@on_megatron
def graphed_calls(row):
    model = gpt()
    forward_and_backward(model)
    model.config.cuda_graph_impl = "local"
    with refused(row):
        forward_and_backward(model)
