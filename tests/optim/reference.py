"""torch's own AdamW and clipping, on float64 copies."""

import torch


def parameters(sizes, dtype, device):
    return [torch.nn.Parameter(torch.randn(size).to(device, dtype)) for size in sizes]


def draw_gradients(params, scale=1.0):
    for param in params:
        param.grad = (scale * torch.randn(param.shape)).to(param)


def weight_of(optimizer, param):
    return optimizer.state[param].get("master_param", param).detach()


class Reference:
    def __init__(self, optimizer):
        self.ours = optimizer
        self.twins = {p: p.detach().double() for group in optimizer.param_groups for p in group["params"]}
        self.theirs = torch.optim.AdamW(
            [{"params": [self.twins[p] for p in group["params"]]} for group in optimizer.param_groups]
        )

    def step(self, loss_scale=1.0):
        """With our optimiser's present gradients and settings."""
        for ours, theirs in zip(self.ours.param_groups, self.theirs.param_groups, strict=True):
            theirs |= {
                name: ours[name] for name in ("betas", "eps", "weight_decay", "decoupled_weight_decay")
            }
            theirs["lr"] = float(ours["lr"])
        for param, twin in self.twins.items():
            twin.grad = None if param.grad is None else param.grad.double() / loss_scale
        if self.ours.max_grad_norm:
            self.norm = torch.nn.utils.clip_grad_norm_(self.twins.values(), self.ours.max_grad_norm)
        self.theirs.step()

    def step_both(self):
        self.step()
        self.ours.step()
        self.check()

    def check(self):
        if self.ours.max_grad_norm:
            torch.testing.assert_close(self.ours.grad_norm.item(), self.norm.item(), rtol=1e-6, atol=0)
        for param, twin in self.twins.items():
            state, weight = self.ours.state[param], weight_of(self.ours, param)
            assert torch.equal(param, weight.to(param.dtype))
            assert_near(weight, twin)
            assert state.keys() - {"master_param"} == self.theirs.state[twin].keys()
            for name, expected in self.theirs.state[twin].items():
                assert state[name].dtype == torch.float32
                assert_near(state[name], expected)


def assert_near(actual, expected):
    """To a few roundings of fp32."""
    largest = expected.abs().max().item() if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.double(), expected.to(actual.device).double(), rtol=0, atol=3e-6 * largest
    )


def joined(param, remainders):
    """The fp32 weight, as Transformer Engine's Adam puts it together."""
    high = param.view(torch.int16) - (remainders < 0).short()
    return torch.stack([remainders, high], -1).view(torch.float32).squeeze(-1)
