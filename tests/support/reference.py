"""The accuracy that every operator promises, against its family's reference.py.

Each definition there works in the dtype of its inputs. In float64 it is the reference; in the operator's own
dtype it is the "unfused" result whose error sets the tolerance.
"""

import math

import torch


def largest(t):
    return t.abs().max().item() if t.numel() else 0.0


def snr(actual, expected):
    """In dB."""
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    return 20 * (expected.norm() / (actual - expected).norm()).log10().item()


def inaccuracy(name, actual, exact, unfused, magnitude=0.0, dtype=None):
    """Says how `actual` breaks the promise, or returns None. eps is that of `dtype`, or else of `actual`.

    Over all elements: error <= 2 * unfused PyTorch's + c * eps * max(largest value, magnitude).
    """
    if actual.shape != exact.shape:
        return f"{name} has shape {actual.shape}, not {exact.shape}"
    if not exact.numel():
        return None
    finite, dtype = exact.isfinite(), dtype or actual.dtype
    errors = (actual.double() - exact).abs().where(actual != exact, 0).nan_to_num(math.inf, math.inf)
    error, unfused_error, largest_value = torch.stack(
        [errors.max(), *(t.where(finite, 0).abs().max() for t in (unfused.double() - exact, exact))]
    ).tolist()
    floor = (8 if dtype == torch.float32 else 1) * torch.finfo(dtype).eps
    allowed = 2 * unfused_error + floor * max(largest_value, magnitude)
    if error <= allowed and math.isfinite(error):
        return None
    worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"{name}: error {error:.3g}, allowed {allowed:.3g}, unfused {unfused_error:.3g}; "
        f"{int((errors > allowed).sum())} of {list(exact.shape)} are off, and {list(worst)} is "
        f"{actual[worst].item():.5g} for {exact[worst].item():.5g}"
    )


def assert_accurate(name, actual, exact, unfused, magnitude=0.0):
    fault = inaccuracy(name, actual, exact, unfused, magnitude)
    assert fault is None, fault


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def results_and_gradients(function, inputs, grads, dtype=None):
    """`grads` has None for each result that the loss does not use."""
    leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in inputs]
    results = as_tuple(function(*leaves))
    used = [
        (result, grad.to(result.dtype))
        for result, grad in zip(results, grads, strict=True)
        if grad is not None
    ]
    gradients = torch.autograd.grad(
        [r for r, _ in used], leaves, [g for _, g in used], materialize_grads=True
    )
    return [t.detach() for t in (*results, *gradients)]


def assert_matches(operator, definition, inputs, grads, magnitudes=None):
    """Checks every result of `operator` and the gradient of every input, and returns them."""
    actual = results_and_gradients(operator, inputs, grads)
    exact = results_and_gradients(definition, inputs, grads, torch.float64)
    unfused = results_and_gradients(definition, inputs, grads)
    names = [f"result {i}" for i in range(len(grads))] + [f"gradient {i}" for i in range(len(inputs))]
    for case in zip(names, actual, exact, unfused, magnitudes or [0.0] * len(names), strict=True):
        assert_accurate(*case)
    return actual
