"""What must happen when a row of the optimiser's is gone. See without.py."""

import torch

from turbofan._compat.torch_optim import may_have_step_hooks


def step_hooks(row):
    assert may_have_step_hooks(torch.optim.SGD([torch.ones(1)]))


own_step_hooks = step_hooks
