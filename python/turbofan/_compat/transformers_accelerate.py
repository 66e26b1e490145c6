"""The private names of transformers that `turbofan.accelerate` uses for attention and the experts."""

from . import Mention, Name, Patch
from .transformers import TRANSFORMERS

IMPLEMENTATION = Name(
    TRANSFORMERS,
    "transformers:PreTrainedConfig()._attn_implementation_internal",
    "transformers:PreTrainedConfig()._experts_implementation_internal",
    symptom="The public setters also switch the sub-configs whose layers accelerate has to leave.",
    if_gone="accelerate leaves attention and the experts as they are, and says why.",
)
TOWERS = Patch(
    TRANSFORMERS,
    "transformers:PreTrainedModel.post_init",
    "transformers:PreTrainedModel.set_attn_implementation",
    symptom='With attn_implementation="turbofan", a vision tower calls attention once for each window.',
)
EXPERTS_GATE = Mention(
    TRANSFORMERS,
    "transformers.integrations.moe:_apply_gate",
    symptom="The experts' activation cannot be probed by itself.",
    if_gone="accelerate leaves the experts as they are, and says why.",
)
