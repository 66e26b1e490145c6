"""torch's private names that the lazy logits of `turbofan.hf` use."""

from . import Mention, Name
from .torch import TORCH

WRAPPER = Name(
    TORCH,
    "torch:Tensor._make_wrapper_subclass",
    symptom="No tensor can stand for logits that have not been computed.",
    if_gone="accelerate leaves the loss as it is, and says why.",
)
AS_PLAIN_TENSORS = Name(
    TORCH,
    "torch._C:DisableTorchFunctionSubclass",
    symptom="Lazy logits cannot hand a call on to torch.",
    if_gone=WRAPPER.if_gone,
)
COMPILATION = Name(
    TORCH,
    "torch._guards:CompileContext.try_get",
    symptom="A compiled model's logits cannot enter another compiled function.",
    if_gone=WRAPPER.if_gone,
)
FSDP_MARK = Mention(
    TORCH,
    "torch.distributed.fsdp._fully_shard._fully_shard:_is_fsdp_managed_module",
    symptom="Logits cannot be read once FSDP has freed the head's weight.",
    if_gone=WRAPPER.if_gone,
)
