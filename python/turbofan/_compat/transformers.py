"""The private names of transformers that `turbofan.hf` uses."""

import transformers

from . import Mention, Name, Table

TRANSFORMERS = Table("transformers", transformers.__version__)

COLLECTOR = Name(
    TRANSFORMERS,
    "transformers.utils.output_capturing:_active_collector",
    "transformers.utils.output_capturing:_active_collector.compiling",
    symptom="A model that collects attention weights gets none.",
    if_gone="Every layer that has been hooked to give weights computes them, in quadratic memory.",
)
CAPTURING_HOOK = Mention(
    TRANSFORMERS,
    "transformers.utils.output_capturing:output_capturing_hook",
    symptom="A compiled layer that collects attention weights gets none.",
    if_gone="Any forward hook counts as that one, and breaks a compiled graph.",
)
