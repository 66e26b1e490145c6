"""An accelerated language model beside the untouched one, and what each of them computes and allocates."""

import copy
import itertools

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turbofan
from tests.hf.models import GROUPED, SIZES, TOKENS, VOCABULARY
from turbofan._accelerate.report import Report
from turbofan.hf._loss import fuse_loss

EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
DECODER = {"vocab_size": VOCABULARY, "d_model": 32, "dropout": 0.0, "init_std": 0.2} | {
    f"decoder_{name}": size for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
SETTINGS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "gemma2": GROUPED | {"final_logit_softcapping": 1.5},
    "granite": GROUPED | {"logits_scaling": 3.0},
    "cohere": GROUPED | {"logit_scale": 0.3},
    "phi": SIZES,  # its head has a bias
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0} | SIZES,
    "mixtral": EXPERTS | {"router_aux_loss_coef": 0.5},
    "bart": DECODER,  # it calls CrossEntropyLoss itself
}


def untouched(name="llama", device="cpu", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(name, **(SETTINGS[name] | {"num_hidden_layers": 1} | changes))
    torch.manual_seed(0)
    # In 5.17, sdpa leaves out Gemma 2's softcap.
    attention = {"attn_implementation": "eager"} if name == "gemma2" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager", **attention)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.to(device, dtype)


def pair(*args, **kwargs):
    """With every part of `accelerate`, and with none."""
    stock = untouched(*args, **kwargs)
    ours = copy.deepcopy(stock)
    assert turbofan.accelerate(ours).replaced["loss"] == [""]
    return ours, stock


def with_the_loss_alone(model):
    """Its logits then have the untouched model's bits."""
    ours = copy.deepcopy(model)
    fuse_loss(ours, Report())
    return ours


def with_lora(model, **options):
    import peft  # it is slow to load

    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))


def labelled(device="cpu", rows=3, tokens=TOKENS, seed=1):
    ids = torch.randint(1, VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids.to(device), "labels": ids.where(ids % 5 != 0, -100).to(device)}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


class Work(TorchDispatchMode):
    """Counts the fused losses, and the times that torch's own product makes logits."""

    def __init__(self, classes=VOCABULARY):
        super().__init__()
        self.classes, self.fused, self.projections, self.calls = classes, 0, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        self.calls.append((func.name(), results))
        self.fused += func.name() == "turbofan::_linear_loss_fwd"
        if func.name() in ("aten::mm", "aten::addmm", "aten::linear"):
            self.projections += any(t.shape[-1] == self.classes for t in tree_leaves(results))
        return results

    @property
    def counts(self):
        return self.fused, self.projections


def cpu_bytes(run):
    """The most that a call has allocated at once, and what it has left allocated."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as found:
        result = run()
    del result
    events = sorted(found.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    totals = list(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return max(totals), totals[-1]
