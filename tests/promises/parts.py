"""What the rows of several families share: exemptions, arguments and a judge."""

import torch
import torch.distributed as dist

from tests.promises.calls import Promise, with_tensors
from tests.support import reference

NO_TENSORS = "They return no tensor"
ONE_STRIDE = "Leading dimensions that do not merge into one stride are copied"
TRAVELS = "What travels between ranks is copied into a dense buffer"


def exempt(reason, *promises):
    return dict.fromkeys(promises, reason)


NOT_AN_OPERATOR = exempt(NO_TENSORS, *(promise for promise in Promise if promise != Promise.REFUSALS))
COMMUNICATES = exempt(TRAVELS, Promise.SLICES, Promise.TRANSPOSES)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def activations(make, *shape):
    """With the first two dimensions swapped in memory, as Megatron has them."""
    return make.normal(shape[1], shape[0], *shape[2:]).transpose(0, 1)


def counting(make, count, dtype=torch.int32):
    return torch.arange(count, dtype=dtype, device=make.device)


def trained_in(found):
    return [key for key in found if isinstance(key, str)]


def by_formula(definition):
    """`definition` takes the operator's keywords, and gives its results in plain PyTorch."""

    def judge(given, found, incoming):
        def evaluate(arguments):
            leaves = {name: arguments[name].detach().requires_grad_() for name in trained_in(found)}
            results = reference.as_tuple(definition(**arguments | leaves))
            if not leaves:
                return dict(enumerate(results))
            grads = [incoming(found[number]).to(t.dtype) for number, t in enumerate(results)]
            gradients = torch.autograd.grad(results, [*leaves.values()], grads)
            return dict(enumerate(t.detach() for t in results)) | dict(zip(leaves, gradients, strict=True))

        exact = evaluate(with_tensors(lambda t: t.double() if t.is_floating_point() else t, given))
        unfused = evaluate(given)
        assert found.keys() == exact.keys()
        for key, t in found.items():
            assert t.dtype == unfused[key].dtype, key
            reference.assert_accurate(str(key), t, exact[key], unfused[key])

    return judge
