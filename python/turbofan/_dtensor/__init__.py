"""Importing this lets attention, the norms and softmax take DTensors."""

import torch

# This costs next to nothing: torch's compiler, which turbofan.nn loads, has imported DTensor already.
if torch.distributed.is_available():
    from .dispatch import register

    register()
