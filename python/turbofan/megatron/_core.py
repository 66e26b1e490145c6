"""Imports megatron-core, ahead of the modules that use it."""

import torch

# Releases up to 0.19 read torch.jit.script as they load, though they never call it. torch 2.16 has none.
_lacks_script = not hasattr(torch.jit, "script")
if _lacks_script:
    vars(torch.jit)["script"] = lambda function: function
try:
    import megatron.core  # noqa: F401
except ModuleNotFoundError as error:
    # Any other missing module is one of Megatron's own dependencies, which its error names.
    if error.name not in ("megatron", "megatron.core"):
        raise
    raise ModuleNotFoundError(
        'turbofan.megatron needs megatron-core. Install it with: pip install "turbofan[megatron]"',
        name=error.name,
    ) from error
finally:
    if _lacks_script:
        del vars(torch.jit)["script"]
