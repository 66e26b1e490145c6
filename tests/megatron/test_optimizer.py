"""Megatron's optimizers on our kernels against the stock ones, and resuming them without the launcher."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MOE,
    RMS,
    forward_and_backward,
    installed,
    make_config,
    make_model,
    megatron_on_group,
    writers_of_older_releases,
)
from tests.packaging import released_files, test_released_files
from tests.support.cuda_on_cpu import cuda_on_cpu
from tests.support.ranks import ENVIRONMENT
from turbofan._compat.megatron_optim import ADAM_BUILDER
from turbofan.megatron import TurboFloat8LocalSpecProvider, _optimizer, gpt_spec

on_cpu = megatron_models.on_cpu
released = test_released_files.released
needs_install = pytest.mark.skipif(not ADAM_BUILDER.applies, reason="install() needs megatron-core 0.21")

SMALL = RMS | {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "kv_channels": 8}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DISTRIBUTED = {"use_distributed_optimizer": True}
DYNAMIC_SCALE = {"initial_loss_scale": 64.0, "loss_scale_window": 1, "hysteresis": 1}


@pytest.fixture
def on_device(device, monkeypatch):
    """With NCCL on a GPU, where gloo can neither gather the parameters nor be captured."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with megatron_on_group(device):
            yield device
    finally:
        dist.destroy_process_group()


@contextmanager
def running(device, is_ours):
    with (
        cuda_on_cpu() if device == "cpu" else nullcontext(),
        installed(_optimizer.install) if is_ours else nullcontext(),
    ):
        yield


class Run:
    def __init__(
        self, device="cpu", dtype=BF16, model=None, wide_grads=True, provider=None, is_tied=False, **settings
    ):
        config = make_config(dtype, **SMALL | (model or {}))
        parallel = {"pre_process": parallel_state.is_pipeline_first_stage()}
        parallel["post_process"] = parallel_state.is_pipeline_last_stage()
        parallel["share_embeddings_and_output_weights"] = is_tied
        self.gpt = make_model(lambda c: gpt_spec(c, provider), config, device, **parallel)
        if ADAM_BUILDER.applies:  # older releases cannot save a model that keeps some weights in fp32
            self.gpt.decoder.layers[0].input_layernorm.float()
        self.gpt.decoder.layers[0].self_attention.linear_proj.weight.shared = True  # as a tied weight's copy
        settings = {
            "lr": 1e-2,
            "adam_eps": 1e-3,
            "weight_decay": 0.1,
            "log_num_zeros_in_grad": True,
        } | settings
        adam = OptimizerConfig(bf16=config.bf16, fp16=config.fp16, params_dtype=dtype, **settings)
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=wide_grads, use_distributed_optimizer=adam.use_distributed_optimizer
        )
        self.model = DistributedDataParallel(config, buffers, self.gpt)
        self.optimizer = get_megatron_optimizer(adam, [self.model], use_gloo_process_groups=False)
        self.members = self.optimizer.chained_optimizers

    def draw_gradients(self, seed, overflows=False):
        generator = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
        scale = self.optimizer.get_loss_scale()
        for weight in self.gpt.parameters():
            weight.main_grad.copy_(torch.randn(weight.shape, generator=generator).relu().to(scale) * scale)
            weight.main_grad.view(-1)[::7] += torch.inf if overflows and dist.get_rank() == 0 else 0

    def train(self, *seeds, overflow=None):
        """What the steps report, and all that they leave."""
        reports = []
        for seed in seeds:
            self.optimizer.zero_grad()
            self.draw_gradients(seed, seed == overflow)
            reports.append([float(value or 0) for value in self.optimizer.step()])
        masters = [
            [t.detach().clone() for t in (p, *map(member.optimizer.state[p].get, ["exp_avg", "exp_avg_sq"]))]
            for member in self.members
            for p in member.get_parameters()
        ]
        weights = [weight.detach().clone() for weight in self.gpt.parameters()]
        return torch.tensor(reports), masters, weights

    def state(self, is_loading, format):
        model = self.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": format}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}


def assert_close(actual, expected):
    """The 16-bit weights may round the other way."""
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(actual[2], expected[2])


def compare_with_stock(device, prepare=lambda run: None, overflow=None, **settings):
    results = []
    for is_ours in (False, True):
        with running(device, is_ours):
            run = Run(device, **settings)
            assert {type(member.optimizer) is _optimizer.Adam for member in run.members} == {is_ours}
            prepare(run)
            results.append(run.train(1, 2, 3, overflow=overflow))
    assert_close(*results[::-1])
    return results[1][0]


CASES = {
    "bf16": {},
    "bf16 gradients": {"wide_grads": False},
    "fp32": {"dtype": FP32},
    "fp16": {"dtype": FP16, "wide_grads": False, "overflow": 2, **DYNAMIC_SCALE},
    "coupled decay, unclipped": {"decoupled_weight_decay": False, "clip_grad": 0.0},
    "a fixed scale, and a norm below the limit": {"clip_grad": 1e9, "loss_scale": 8.0},
}


@needs_install
@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_steps_match_the_stock_ones(on_device, case, is_distributed):
    reports = compare_with_stock(on_device, use_distributed_optimizer=is_distributed, **CASES[case])
    assert reports[:, 0].tolist() == [1, case != "fp16", 1]


def clip_a_group_apart(run):
    for master in run.members[0].get_parameters()[::2]:
        master.grad_norm_group = "mtp"


def hook_the_step(run):
    """One hook sees clipped gradients, and what the other does to a weight reaches the model."""
    adam, master = run.members[0].optimizer, run.members[0].get_parameters()[-1]

    def square(*_):
        master.grad.square_()

    adam.register_step_pre_hook(square)
    adam.register_step_post_hook(lambda *_: master.mul_(0.5))


def step_by_hand(run):
    def step():
        run.optimizer.prepare_grads()
        run.members[0].clip_grad_norm(0.5)
        return (
            run.optimizer.get_grad_norm(),
            run.optimizer.count_zeros(),
            run.optimizer.step_with_ready_grads(),
        )

    run.optimizer.step = step


def step_the_member(run):
    run.optimizer = run.members[0]


@needs_install
@pytest.mark.parametrize("prepare", [clip_a_group_apart, hook_the_step, step_by_hand, step_the_member])
def test_other_ways_to_step(on_device, prepare):
    compare_with_stock(on_device, prepare, wide_grads=False, **DISTRIBUTED)


@needs_install
def test_a_floor_on_the_embeddings_norm_reaches_the_model(on_device):
    compare_with_stock(on_device, embedding_min_norm=2.0, **DISTRIBUTED)


def ranks_match_stock(device, sizes, model, cases):
    with megatron_on_group(device, **sizes):
        for case in cases:
            compare_with_stock(device, model=sizes | model | {"num_layers": 2}, **case)


EXPERTS = MOE | {"moe_layer_freq": 1, "moe_shared_expert_intermediate_size": 16}


@needs_install
@pytest.mark.parametrize(
    ("sizes", "model"),
    [
        ({}, {}),
        ({"tensor_model_parallel_size": 2}, {}),
        ({"pipeline_model_parallel_size": 2}, {"pipeline_dtype": BF16}),
        ({"expert_model_parallel_size": 2}, EXPERTS),
    ],
    ids=["dp", "tp", "pp", "ep"],
)
def test_ranks_match_the_stock_ones(ranks, device, sizes, model):
    cases = [DISTRIBUTED, DISTRIBUTED | CASES["fp16"], {"wide_grads": False}]
    ranks(2, device).run(ranks_match_stock, device, sizes, model, cases)


class Operators(TorchDispatchMode):
    """Those that launch or wait."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names += [] if op.is_view else [op.name()]
        return op(*args, **kwargs or {})


@needs_install
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_step_takes_two_passes_and_never_waits(on_device, is_distributed):
    seen = []
    for layers in (1, 3):
        with running(on_device, True):
            settings = {"log_num_zeros_in_grad": False, "use_distributed_optimizer": is_distributed}
            run = Run(on_device, model={"num_layers": layers}, wide_grads=False, **settings)
            run.train(1)
            with Operators() as operators:
                run.optimizer.step()
        seen.append([name for name in operators.names if name != "aten::_foreach_zero_"])
    assert seen[0] == seen[1]
    assert [name for name in seen[0] if "turbofan" in name] == [
        "turbofan::_scan_gradients",
        "turbofan::_adamw",
    ]
    assert not {"aten::_local_scalar_dense", "aten::copy_", "aten::_to_copy"} & set(seen[0])


@needs_install
def test_the_step_ends_delayed_scalings(on_cpu):
    with running("cpu", True):
        run = Run(provider=TurboFloat8LocalSpecProvider("delayed"), **DISTRIBUTED)
        forward_and_backward(run.model)
        history = run.gpt.decoder.layers[0].mlp.linear_fc1.amax_history
        assert history[2, 0] != 0
        with Operators() as operators:
            run.optimizer.step()
    assert history[2, 0] == 0
    assert "turbofan::_scale_gradients" not in operators.names


@needs_install
@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_captured_step_follows_the_rate(on_device):
    results = []
    for is_captured in (False, True):
        with running("cuda", True):
            run = Run("cuda", optimizer_cuda_graph=is_captured, log_num_zeros_in_grad=False)
            run.train(1)
            if is_captured:
                run.optimizer.load_state_dict(run.optimizer.state_dict())
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    report = run.optimizer.step()
                run.optimizer.step = lambda graph=graph, report=report: graph.replay() or report
            for group in run.optimizer.param_groups:
                group["lr"] *= 0.5
            results.append(run.train(2, 3))
    graph.reset()  # NCCL's group waits for the graphs that hold it
    assert_close(*results)


@pytest.mark.parametrize(
    ("format", "saver_is_ours", "loader_is_ours"),
    [
        ("dp_reshardable", False, False),
        *(
            pytest.param(format, is_ours, not is_ours, marks=needs_install)
            for format in ("dp_reshardable", "fully_reshardable", None)
            for is_ours in (False, True)
        ),
    ],
)
def test_a_resumed_run_takes_the_same_steps(on_cpu, tmp_path, format, saver_is_ours, loader_is_ours):
    """Without a format, the optimizer is not the distributed one."""
    settings = {"use_distributed_optimizer": format is not None, "clip_grad": 0.0}
    with running("cpu", saver_is_ours), writers_of_older_releases():
        first = Run(**settings)
        first.train(1, 2, 3)
        dist_checkpointing.save(first.state(False, format), str(tmp_path))
        expected = first.train(4, 5)
    with running("cpu", loader_is_ours):
        second = Run(**settings)
        loaded = dist_checkpointing.load(second.state(True, format), str(tmp_path))
        second.gpt.load_state_dict(loaded["model"])
        second.optimizer.load_state_dict(loaded["optimizer"])
        actual = second.train(4, 5)
    assert_close(actual, expected)
    if saver_is_ours == loader_is_ours:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_install
@pytest.mark.parametrize("is_distributed", [False, True])
def test_the_state_has_the_stock_format(on_device, is_distributed):
    saved = []
    for is_ours in (False, True):
        with running(on_device, is_ours):
            run = Run(on_device, wide_grads=False, use_distributed_optimizer=is_distributed)
            run.train(1, 2)
            saved.append(copy.deepcopy(run.optimizer.state_dict()))
    groups = [state["optimizer"].pop("param_groups") for state in saved]
    assert all(theirs.items() <= ours.items() for theirs, ours in zip(*groups, strict=True))
    torch.testing.assert_close(*saved)


@needs_install
def test_steps_that_are_kept_by_group(on_cpu):
    """As Transformer Engine's and Apex's Adam keep them."""
    weight = torch.ones(3)
    defaults = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "bias_correction": True}
    adam = _optimizer.Adam(torch.optim.Optimizer([weight], defaults), OptimizerConfig())
    state = {0: {"exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}}
    adam.load_state_dict({"state": state, "param_groups": [defaults | {"params": [0], "step": 1000}]})
    weight.grad = torch.ones(3)
    adam.step()
    assert weight.tolist() == pytest.approx([0.9] * 3, rel=1e-5)
    saved = adam.state_dict()
    torch.testing.assert_close(saved["state"], state)
    assert saved["param_groups"][0].items() >= (defaults | {"step": 1001}).items()


@needs_install
@pytest.mark.parametrize("format", released_files.FORMATS)
def test_a_released_run_opens_whole_and_goes_on(on_cpu, released, format):
    with installed(_optimizer.install):
        test_released_files.test_a_run_opens_whole_and_goes_on(on_cpu, released, "moe", format)
