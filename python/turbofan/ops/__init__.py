"""The operators. All work under torch.compile, and have gradients unless they write in place or quantise."""

# ruff: noqa: F403

import typing as _typing

from . import _dispatch
from ._attention import *
from ._attention.sdpa import *
from ._collective import *
from ._collective.peer_memory import *
from ._experts import *
from ._fp8_config import *
from ._glu import *
from ._kvcache import *
from ._linear import *
from ._loss import *
from ._norm import *
from ._permute import *
from ._quantize import *
from ._rope import *
from ._router import *
from ._softmax import *
from ._usp import *

_dispatch.register_families()

if not _typing.TYPE_CHECKING:  # a type checker follows the stars, and cannot read a computed list
    __all__ = [name for name in dir() if not name.startswith("_")]
