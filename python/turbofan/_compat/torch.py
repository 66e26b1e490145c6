"""torch's private names that Python uses, and our patches of torch. `binding.py` has the binding's."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import Name, Patch, Row, Table, look_up

TORCH = Table("torch", torch.__version__)

_RUN_EAGERLY = "Our operators break a compiled graph, and run eagerly."

# ---- Operators and tensors

SCHEMA = Name(
    TORCH,
    "torch:ops.aten.neg.default._schema",
    symptom="An operator's arguments have no names.",
    if_gone=f"FLOP counts and DTensor raise, and a wrong type gets torch's error. {_RUN_EAGERLY}",
)


def schema_arguments(op: Any) -> list[Any]:
    SCHEMA.require()
    return op._schema.arguments  # type: ignore[no-any-return]


class _Wording(Row):
    def finds(self, target: str) -> bool:
        try:
            torch.ops.aten.neg.default("no tensor")
        except RuntimeError as error:
            return refused_argument("aten", str(error)) == "self"
        return False


WRONG_TYPE = _Wording(
    TORCH,
    "Expected a value of type",
    symptom="An argument of the wrong type raises a RuntimeError that quotes the schema, and no TypeError.",
)


def refused_argument(namespace: str, message: str) -> str | None:
    """The argument whose type torch's message complains of."""
    found = re.match(rf"{namespace}::.* {WRONG_TYPE.targets[0]} .* for argument '(\w+)'", message)
    return found[1] if found else None


IS_FAKE = Name(
    TORCH,
    "torch._subclasses.fake_tensor:is_fake",
    symptom="The host reads the values of a tensor that has none.",
    if_gone="Every subclass of Tensor counts as fake.",
)
PROXY_MODE = Name(
    TORCH,
    "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    symptom="make_fx keeps the branch that one input's values took.",
    if_gone="The host reads no mask and no offsets, as under graph capture.",
)
VERSION = Name(
    TORCH,
    "torch:Tensor._version",
    symptom="An edit of Megatron's mask between two layers goes unseen.",
    if_gone="Each layer reads the mask anew.",
)
FOREACH_ZERO = Name(
    TORCH,
    "torch:_foreach_zero_",
    symptom="Ending delayed scaling's step takes a launch for each layer.",
)
ASSERT_ASYNC = Name(
    TORCH,
    "torch:_assert_async",
    symptom="Bad cu_seq_lens mix documents where the host cannot wait to check them.",
    if_gone="Such a call raises, and accelerate leaves RoPE whose tables it would have to check.",
)
TREE_MAP_ONLY = Name(
    TORCH,
    "torch.utils._pytree:tree_map_only",
    symptom="A transformers model hands our stand-in for its mask to a torch function.",
    if_gone="That call raises.",
)

# ---- Modules

CONVERT = Name(
    TORCH,
    "torch.nn:Module._apply",
    symptom="to() rounds an amax history, to_empty() fills it with garbage, and a weight loses its loader.",
    if_gone="Delayed scaling raises. GemmaRMSNorm's weight may lack its weight_loader.",
)
LOAD_STATE = Name(
    TORCH,
    "torch.nn:Module._load_from_state_dict",
    symptom="SelfAttention loads int8 codes as floats, and Transformer Engine's extra states are unexpected.",
    if_gone="SelfAttention raises. Other modules load by torch's rules.",
)
CLASS_NAME = Name(
    TORCH,
    "torch.nn:Module._get_name",
    symptom="A printed model does not show which norms are fused.",
)
PARAMETERS = Name(
    TORCH,
    "torch.nn:Module()._parameters",
    symptom="A norm's copy shares its parameters, and so cannot be probed.",
    if_gone="replace_norms leaves the norms as they are, and says why.",
)
BUFFERS = Name(
    TORCH,
    "torch.nn:Module()._buffers",
    symptom="A module's copy shares its buffers, and so cannot be probed.",
    if_gone="accelerate leaves the modules as they are, and says why.",
)
SUBMODULES = Name(
    TORCH,
    "torch.nn:Module()._modules",
    symptom="A module's copy shares its children, and so cannot be probed.",
    if_gone="accelerate leaves the modules as they are, and says why.",
)
GLOBAL_HOOKS = Name(
    TORCH,
    "torch.nn.modules.module:_has_any_global_hook",
    symptom="A hook on all modules sees a fused residual sum, and misses part of its gradient.",
    if_gone="Megatron's residual add is not fused.",
)
HOOKS = Name(
    TORCH,
    *("torch.nn:Module()._forward_hooks", "torch.nn:Module()._forward_pre_hooks"),
    *("torch.nn:Module()._backward_hooks", "torch.nn:Module()._backward_pre_hooks"),
    symptom="A hook misses part of a fused residual sum's gradient, or a compiled model's attention weights.",
    if_gone="Every module counts as hooked: the add is not fused, and transformers' layers break a graph.",
)
_HOOKS_ARE_HIDDEN = bool(HOOKS.missing)


def may_be_hooked(module: Module, harmless: str) -> bool:
    """`harmless` names a Python module whose forward pre-hooks do not count."""
    if _HOOKS_ARE_HIDDEN or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return not all(hook.__module__ == harmless for hook in module._forward_pre_hooks.values())


def may_have_forward_hook(module: Module, name: str | None) -> bool:
    """Of that name, or of any if it is None."""
    if _HOOKS_ARE_HIDDEN:
        return True
    # Read as an attribute, an empty table gets no guard, and a compiled graph would outlive that.
    if len(super(Module, module).__getattribute__("_forward_hooks")) == 0:
        return False
    return name is None or name in [
        getattr(hook, "__name__", None) for hook in module._forward_hooks.values()
    ]


GRADIENT_HOOKS = Name(
    TORCH,
    *("torch:Tensor._backward_hooks", "torch:Tensor._post_accumulate_grad_hooks"),
    symptom="A hook on a parameter is shown a placeholder, and its edits of the gradient are lost.",
    if_gone="Every parameter counts as hooked, and Megatron adds the embedding's gradient.",
)


def may_have_gradient_hook(weight: Tensor) -> bool:
    return bool(GRADIENT_HOOKS.missing or weight._backward_hooks or weight._post_accumulate_grad_hooks)


# ---- Compilers

CACHE_KEY = Patch(
    TORCH,
    "torch._inductor.config:unsafe_marked_cacheable_functions",
    symptom="A cached graph outlives the binding whose private operators it holds.",
    if_gone=_RUN_EAGERLY,
)
SIDE_EFFECT = Name(
    TORCH,
    "torch.fx.node:has_side_effect",
    "torch.fx.node:Node.is_impure",
    symptom="A compiler drops a collective or a check whose results are unused, and the other ranks hang.",
    if_gone=_RUN_EAGERLY,
)
keep_if_unused, is_impure = SIDE_EFFECT.get(lambda op: op), SIDE_EFFECT.get_all()[1]
FORWARD_TAG = Name(
    TORCH,
    "torch._functorch.partitioners:_has_tag_must_be_in_forward",
    needs=SIDE_EFFECT,
    symptom="A compiled backward repeats a collective whose results it does not even use.",
    if_gone=_RUN_EAGERLY,
)
JOINT_GRAPH = Name(
    TORCH,
    "torch._functorch._aot_autograd.utils:_is_tangent",
    "torch._functorch.partitioners:_has_tag_is_backward",
    "torch._functorch.partitioners:must_recompute",
    "torch._higher_order_ops.auto_functionalize:auto_functionalized",
    "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2",
    needs=FORWARD_TAG,
    symptom="Forward, backward, checkpointed and in-place calls look alike in AOTAutograd's joint graph.",
    if_gone=_RUN_EAGERLY,
)


def keep_in_forward(node: torch.fx.Node) -> None:
    """Sets what FORWARD_TAG reads."""
    node.meta["partitioner_tag"] = "must_be_in_forward"


PARTITIONER = Patch(
    TORCH,
    "torch._functorch.partitioners:_extract_fwd_bwd_modules",
    needs=JOINT_GRAPH,
    when=lambda: not SCHEMA.missing,
    symptom="To save memory, a compiled backward draws a new seed, or repeats a collective or an edit.",
    if_gone=_RUN_EAGERLY,
)
LOWERINGS = Name(
    TORCH,
    *("torch._inductor.ir:_CollectiveKernel.create", "torch._inductor.ir:TensorBox.create"),
    *("torch._inductor.lowering:make_fallback", "torch._inductor.lowering:constrain_to_fake_tensors"),
    "torch._inductor.lowering:lowerings",
    symptom="Inductor orders our collectives by their sizes, which differ between ranks.",
    if_gone="Compiling a collective raises.",
)
TRACED_CODE = Name(
    TORCH,
    "torch._guards:TracingContext.get_traced_code",
    symptom="In a compiled transformers model, a vision tower takes the text's cu_seq_lens for its own.",
    if_gone="Compiling such a call raises.",
)
TRACED_FRAME = Name(
    TORCH,
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    symptom="Compiled, a model that asks by argument gets no attention weights.",
    if_gone="Compiling such a model raises.",
)


def traced_arguments(module: str, name: str) -> Iterator[object]:
    """Its value in each frame from `module` that Dynamo is inlining. Reading one makes Dynamo guard on it."""
    frame = TRACED_FRAME.get()().output.current_tx
    while frame is not None:
        if frame.f_globals.get("__name__") == module and name in frame.symbolic_locals:
            yield frame.symbolic_locals[name].as_python_constant()
        frame = frame.parent


JIT_SCRIPT = Patch(
    TORCH,
    "torch.jit:script",
    adds=True,
    when=lambda: not hasattr(torch.jit, "script"),
    symptom="Megatron up to 0.19 cannot be imported: it reads this, though it never calls it.",
)

# ---- Distributed

GROUP_RANKS = Name(
    TORCH,
    "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    symptom="A process group cannot be found by its ranks.",
    if_gone="A tuple of several ranks as `group` raises.",
)
SYMMETRIC_MEMORY = Name(
    TORCH,
    "torch._C._distributed_c10d:_SymmetricMemory.empty_strided_p2p",
    "torch._C._distributed_c10d:_SymmetricMemory.rendezvous",
    symptom="Peer memory comes from torch's pool, which keeps it after close().",
    if_gone="enable_peer_memory raises.",
)
NO_MODES = Name(
    TORCH,
    "torch.utils._python_dispatch:_disable_current_modes",
    symptom="A trace or a FLOP count includes the meta call that plans a DTensor's placements.",
    if_gone="Our operators raise on DTensors.",
)
_DTENSOR_KEY = "torch.distributed.tensor:DTensor._stable_hash_for_caching"
DTENSOR_KEY = Patch(
    TORCH,
    _DTENSOR_KEY,
    since=(2, 12),
    when=lambda: TORCH.release >= (2, 16) or look_up(_DTENSOR_KEY),  # it came at some time in between
    symptom="Ranks whose devices have one name load one another's compiled graph, with its cut of the mask.",
    if_gone="On DTensors, our operators break a compiled graph, and run eagerly.",
)


def eager_unless_sound(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op` itself, unless a compiled graph that holds it could be wrong."""
    for row in (SCHEMA, CACHE_KEY, PARTITIONER):
        if row.missing:
            return torch.compiler.disable(op, reason=str(row))  # type: ignore[no-any-return,no-untyped-call]
    return op
