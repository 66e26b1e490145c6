"""Megatron's CUDA graphs after `install()`: a run with them is the eager run. The CPU records them."""

import math
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import cuda_graphs
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from tests.megatron import models
from tests.support.cuda_on_cpu import cuda_on_cpu
from tests.support.recorder import recorded_graphs
from turbofan.megatron import _graphs
from turbofan.megatron._launcher import idle_flags

pytestmark = models.needs_install

STEPS, LENGTH, BATCH, VOCABULARY, LAYERS = 4, 32, 2, 128, 2
DENSE = models.RMS | models.SWIGLU
DENSE |= {"num_layers": LAYERS, "hidden_size": 128, "ffn_hidden_size": 128, "num_attention_heads": 2}
DENSE |= {"init_method_std": 0.05, "transformer_impl": "transformer_engine", "cuda_graph_warmup_steps": 1}
DENSE |= dict.fromkeys(("gradient_accumulation_fusion", "apply_rope_fusion"), True)
MOE = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
MOE |= {"moe_aux_loss_coeff": 1e-2, "moe_z_loss_coeff": 1e-3, "moe_shared_expert_intermediate_size": 128}
MOE |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
DELAYED = {
    "fp8": "hybrid",
    "fp8_recipe": "delayed",
    "fp8_amax_history_len": 4,
    "fp8_amax_compute_algo": "max",
}
TENSORWISE, BLOCKWISE = ({"fp8": "e4m3", "fp8_recipe": recipe} for recipe in ("tensorwise", "blockwise"))
DROPOUT = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
LOCAL, WHOLE = {"cuda_graph_impl": "local"}, {"cuda_graph_impl": "full_iteration"}
EP, TP, PP = ({f"{kind}_model_parallel_size": 2} for kind in ("expert", "tensor", "pipeline"))


def scoped(names, kind="transformer_engine"):
    return {"cuda_graph_impl": kind, "cuda_graph_modules": names.split()}


def recomputing(names):
    return {"recompute_granularity": "selective", "recompute_modules": names.split()}


@dataclass(frozen=True)
class Case:
    """
    Args:
        replays: In the last step, on each rank. A region has two for each microbatch.
        rounds_alike: False where a graph cuts a fusion or a sum in two, or leaves a mask to the kernels.
        documents: The (step, microbatch) pairs whose mask is not the plain causal one. None passes no mask.
        hooks_from: The first step in which DistributedDataParallel's hooks gather the weights. They have
            just been gathered, as for a checkpoint.
    """

    settings: dict
    graphs: dict
    replays: int
    rounds_alike: bool = True
    sizes: dict = field(default_factory=dict)
    microbatches: tuple = (2,) * STEPS
    documents: tuple | None = ()
    steps_in_graph: bool = False
    adam: dict = field(default_factory=dict)
    decays: tuple = (0.1,) * STEPS
    overlaps: bool = False
    hooks_from: int = 0
    is_packed: bool = False
    pattern: str | None = None
    warns: str | None = None


def batches_of(case, step, device):
    generator = torch.Generator().manual_seed(10 * step + parallel_state.get_data_parallel_rank())
    for index in range(case.microbatches[step]):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator).to(device)
        batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
        if case.documents is not None:
            batch["mask"] = models.causal_mask(LENGTH, device=device)
            batch["mask"][..., 5 + step :, : 5 + step] = (step, index) in case.documents
        if case.is_packed:
            offsets = torch.tensor([0, 5 + step + index, LENGTH, BATCH * LENGTH], device=device).int()
            longest = {"max_seqlen_q": LENGTH, "max_seqlen_kv": LENGTH}
            batch = {name: t.reshape(1, -1) for name, t in batch.items()}
            batch["pack"] = PackedSeqParams("thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets, **longest)
        yield batch


def forward_step(batches, model):
    batch = next(batches)
    tokens, options = batch["tokens"], {"labels": batch["labels"], "packed_seq_params": batch.get("pack")}
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    losses = model(tokens, positions, batch.get("mask"), **options)
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def make_stage(case, config, stage, device):
    from megatron.core.full_cuda_graph import get_shared_capture_stream

    place = {"ignore_virtual": False, "vp_stage": stage}
    options = {"vocab_size": VOCABULARY, "max_sequence_length": LENGTH, "position_embedding_type": "rope"}
    options |= {"pre_process": parallel_state.is_pipeline_first_stage(**place), "vp_stage": stage}
    options |= {"post_process": parallel_state.is_pipeline_last_stage(**place)}
    if case.pattern:
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        model = HybridModel(config, hybrid_stack_spec, hybrid_layer_pattern=case.pattern, **options)
    else:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, True, vp_stage=stage)
        if config.mtp_num_layers:
            options["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, True)
        model = GPTModel(config, spec, **options)
    model = Float16Module(config, model.to(device)) if config.bf16 else model.to(device)
    overlaps = dict.fromkeys(("overlap_grad_reduce", "overlap_param_gather"), case.overlaps)
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True, **overlaps)
    torch.cuda.synchronize()
    with torch.cuda.stream(None if config.cuda_graph_impl == "none" else get_shared_capture_stream()):
        model = DistributedDataParallel(config, ddp, model)  # on that stream, as the launcher has it
    torch.cuda.synchronize()
    return model


@contextmanager
def as_in_a_new_process(device, is_graph_safe):
    """Megatron keeps these for the process."""
    from megatron.core import full_cuda_graph
    from megatron.core.transformer.moe import moe_logging

    tracker = tensor_parallel.random.CudaRNGStatesTracker(use_cudagraphable_rng=is_graph_safe)
    buffers = {"training": [], "validation": []}
    with ExitStack() as undo:
        for holder, values in {
            tensor_parallel.random: {
                "_CUDA_RNG_STATE_TRACKER": tracker,
                "_CUDA_RNG_STATE_TRACKER_INITIALIZED": True,
            },
            full_cuda_graph: {"_shared_capture_stream": None, "_shared_graph_pool": None},
            full_cuda_graph.StaticBufferLoader: {"static_buffers": buffers},
            cuda_graphs: {"fwd_buffer_reuse_ref_count": 0},
            cuda_graphs.CudaGraphManager: {"global_capture_stream": None},
            moe_utils.MoEAuxLossAutoScaler: {"main_loss_backward_scale": None},
            moe_logging: {"_MOE_METRICS_TRACKER": None},
        }.items():
            undo.enter_context(mock.patch.multiple(holder, **values))
        undo.callback(torch.cuda.set_stream, torch.cuda.default_stream())
        undo.callback(parallel_state.destroy_model_parallel)  # with all graphs
        torch.manual_seed(0)
        if device == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield


@contextmanager
def counting_replays():
    found, replay = Counter(), torch.cuda.CUDAGraph.replay

    def counted(graph):
        found["replays"] += 1
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield found


def train(case, graphs, device, dtype):
    """What each step leaves behind, by name, and how many graphs it replayed. It evaluates between steps."""
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper

    settings = DENSE | case.settings | case.sizes | (graphs or {}) | {"pipeline_dtype": dtype}
    config = models.make_config(dtype, **settings, deallocate_pipeline_outputs=True, batch_p2p_comm=False)
    config.finalize_model_grads_func = finalize_model_grads
    is_exact = case.rounds_alike or dtype == torch.float32  # or else the runs must not drift apart
    seen = {}
    with as_in_a_new_process(device, graphs is not None), counting_replays() as counts:
        chunks = config.virtual_pipeline_model_parallel_size
        stages = [make_stage(case, config, stage, device) for stage in (range(chunks) if chunks else [None])]
        config.no_sync_func = [stage.no_sync for stage in stages] if chunks else stages[0].no_sync
        steps_in_graph = case.steps_in_graph and graphs is not None
        options = {"bf16": config.bf16, "params_dtype": dtype, "optimizer_cuda_graph": steps_in_graph}
        options |= {"use_distributed_optimizer": True, "overlap_param_gather": case.overlaps}
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1.0, **options, **case.adam), stages)
        take_step = OptimizerCudaGraphWrapper(optimizer.step) if steps_in_graph else optimizer.step
        schedule = get_forward_backward_func()
        if config.cuda_graph_impl == "full_iteration":
            schedule = FullCudaGraphWrapper(schedule)

        def losses_of(step, trains):
            with torch.set_grad_enabled(trains):
                results = schedule(
                    forward_step_func=forward_step,
                    data_iterator=[batches_of(case, step, device) for _ in stages],
                    model=[stage.train(trains) for stage in stages],
                    num_microbatches=case.microbatches[step],
                    seq_length=LENGTH,
                    micro_batch_size=BATCH,
                    forward_only=not trains,
                )
            return torch.tensor([result["loss"].item() for result in results])

        for step in range(len(case.microbatches)):
            counts.clear()
            if step < case.hooks_from and stages[0].remove_forward_pre_hook_handles:
                stages[0].disable_forward_pre_hook(param_sync=False)
            if step == case.hooks_from > 0:
                stages[0].start_param_sync(force_sync=True)
                stages[0].enable_forward_pre_hook()
            for group in optimizer.param_groups:
                rate, group["weight_decay"] = 2.0 ** (-(8 if is_exact else 14) - step % 2), case.decays[step]
                group["lr"] = group["lr"].fill_(rate) if steps_in_graph else rate
            for stage in stages:
                stage.zero_grad_buffer()
            optimizer.zero_grad()
            found = {"losses": losses_of(step, True)}
            for name, entry in moe_utils.get_moe_metrics_tracker().metrics.items():
                found[name] = entry.values.clone()
            moe_utils.get_moe_metrics_tracker().clear()
            for index, stage in enumerate(stages):
                found |= {
                    f"gradient of {index}.{name}": p.main_grad.clone() for name, p in stage.named_parameters()
                }
            found["norm of the gradients"] = torch.as_tensor(take_step()[1])
            if step % 2 and not case.overlaps:
                found["validation"] = losses_of(step - 1, False)
            for index, stage in enumerate(stages):
                state = dict(stage.named_parameters()) | dict(stage.named_buffers())
                found |= {f"{index}.{name}": t for name, t in state.items() if not case.overlaps}
            seen |= {(step, name): t.detach().double().cpu().clone() for name, t in found.items()}
    return seen, counts["replays"]


def both_runs(case, device):
    # In fp32 the two differ by little even where they round otherwise.
    dtype = torch.float32 if device == "cpu" and not case.rounds_alike else torch.bfloat16
    runs = []
    with models.installed(), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* without its CUDA graph")
        for graphs in (None, case.graphs):
            with models.megatron_on_group(device, **case.sizes), ExitStack() as on_cpu:
                if device == "cpu":
                    on_cpu.enter_context(cuda_on_cpu())
                    on_cpu.enter_context(recorded_graphs())
                runs.append(train(case, graphs, device, dtype))
    return *runs, {str(one.message) for one in caught if "without its CUDA graph" in str(one.message)}


def allowed_error(case, device, name):
    if case.rounds_alike:
        return 0
    if device == "cpu":
        return 1e-4
    # In bf16 a few tokens choose other experts. The gradient of another batch would be off by 1.4.
    return 5e-3 if name in ("losses", "validation") else 0.4 if "gradient" in name else math.inf


def check(case, device, results):
    for (eager, none), (graphed, replays), told in results:
        errors = {key: (graphed[key] - t).norm() / t.norm().clamp(min=1e-30) for key, t in eager.items()}
        wrong = [
            f"step {step}, {name}: {error:.1e}"
            for (step, name), error in errors.items()
            if not error <= allowed_error(case, device, name)
        ]
        losses = [
            f"{key}: {t.tolist()}, {graphed[key].tolist()}" for key, t in eager.items() if "losses" in key
        ]
        assert not wrong, "\n".join([f"{len(wrong)} of {len(errors)} differ", *wrong[:25], *losses, *told])
        assert (none, replays) == (0, case.replays), told
        assert [case.warns in message for message in told] == ([True] if case.warns else [])


MTP, LATENT = {"mtp_num_layers": 1}, models.MLA | {"apply_rope_fusion": False}
IN_16_BITS = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.float16}
IN_16_BITS |= {"use_precision_aware_optimizer": True}
CASES = {
    "layers": Case({}, LOCAL, 8),
    "layers, delayed": Case(DELAYED, {"enable_cuda_graph": True}, 8),
    "layers, tensorwise": Case(TENSORWISE, {"external_cuda_graph": True}, 8),
    "layers, dropout": Case(DROPOUT | recomputing("core_attn"), scoped("attn mlp"), 8),
    "layers, experts": Case(MOE, scoped("moe", "local"), 8),
    "layers, blockwise experts": Case(MOE | BLOCKWISE, scoped("attn moe_router moe_preprocess"), 8),
    "layers, MLA and later tokens": Case(LATENT | MOE | MTP, LOCAL, 12),
    "layers, recomputed latents": Case(LATENT | BLOCKWISE | recomputing("mla_up_proj layernorm"), LOCAL, 8),
    "layers, overlapped": Case(TENSORWISE, LOCAL, 8, overlaps=True),
    "layers, a new mask": Case({}, LOCAL, 4, documents=((2, 0), (3, 1)), warns="unlike"),
    "layers, documents": Case({}, LOCAL, 8, documents=[(s, m) for s in range(STEPS) for m in (0, 1)]),
    "layers, packed": Case(MOE, LOCAL, 8, documents=None, is_packed=True),
    "routers": Case(MOE, scoped("moe_router moe_preprocess"), 8, False),
    "attention, recomputed experts": Case(MOE | recomputing("moe"), scoped("attn", "local"), 8, False),
    "attention, dropped tokens": Case(MOE | {"moe_expert_capacity_factor": 1.0}, LOCAL, 8, False),
    "hybrid": Case(MOE | TENSORWISE | {"num_layers": 3}, scoped("attn mlp moe"), 12, pattern="*-E"),
    "iteration": Case(DROPOUT, WHOLE, 2, documents=None),
    "iteration, delayed": Case(DELAYED, scoped("full_iteration", "local"), 2, documents=None),
    "iteration, tensorwise": Case(TENSORWISE | FULL_RECOMPUTE, WHOLE, 2, documents=None),
    "iteration, delayed and recomputed": Case(DELAYED | FULL_RECOMPUTE, WHOLE, 2, documents=None),
    "iteration, experts": Case(MOE, WHOLE, 2, False, documents=((2, 0),)),
    "iteration, blockwise experts": Case(MOE | BLOCKWISE | MTP, WHOLE, 2, documents=None),
    "iteration, overlapped": Case(TENSORWISE, WHOLE, 1, documents=None, overlaps=True),
    "iteration, growing": Case({}, WHOLE, 1, microbatches=(1, 1, 2, 2, 2), decays=(0.1,) * 5, documents=None),
    "iteration and step": Case(MOE | BLOCKWISE, WHOLE, 3, documents=None, steps_in_graph=True),
    "step in 16 bits": Case({}, WHOLE, 3, documents=None, steps_in_graph=True, adam=IN_16_BITS),
    "layers and step": Case(DELAYED, LOCAL, 9, steps_in_graph=True),
    "step, new decay": Case({}, {}, 0, steps_in_graph=True, decays=(0.1, 0.1, 0.1, 0.5), warns="settings"),
    "none, recomputed dropout": Case(DROPOUT | FULL_RECOMPUTE, WHOLE, 0),
}
INTERLEAVED = PP | {"virtual_pipeline_model_parallel_size": 2}
CASES_OF_TWO = {
    "data": Case(TENSORWISE, LOCAL, 8, overlaps=True),
    "data, iteration": Case({}, WHOLE, 1, documents=None, overlaps=True, hooks_from=2),
    "pipeline": Case(DELAYED, LOCAL, 8, sizes=PP, microbatches=(3, 3, 2, 4)),
    "interleaved": Case(MOE | {"num_layers": 4}, LOCAL, 24, sizes=INTERLEAVED, microbatches=(4, 4, 2, 6)),
    "experts": Case(MOE, scoped("attn moe_router moe_preprocess"), 16, False, sizes=EP),
    "tensor": Case(DROPOUT | {"sequence_parallel": True}, LOCAL, 8, sizes=TP),
}


RECORDED = [
    *("layers, dropout", "layers, blockwise experts", "layers, a new mask", "layers and step", "hybrid"),
    *("attention, recomputed experts", "attention, dropped tokens", "step, new decay"),
    *("iteration, delayed", "iteration, growing", "iteration and step"),
]


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_graphs_give_the_eager_run(name):
    with models.megatron_running("cpu"):
        check(CASES[name], "cpu", [both_runs(CASES[name], "cpu")])


@pytest.mark.parametrize("name", ["interleaved", "experts", "data, iteration"])
def test_recorded_graphs_on_two_ranks(ranks, name):
    check(CASES_OF_TWO[name], "cpu", ranks(2).run(both_runs, CASES_OF_TWO[name], "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES | CASES_OF_TWO)
def test_graphs_give_the_eager_run(ranks, name):
    """In processes that a failed capture ends."""
    case, size = (CASES[name], 1) if name in CASES else (CASES_OF_TWO[name], 2)
    check(case, "cuda", ranks(size, "cuda").run(both_runs, case, "cuda", timeout=90))


# ---- Settings

ENGINES = {"cuda_graph_impl": "transformer_engine"}


@pytest.mark.parametrize(
    ("settings", "expected", "idle"),
    [
        (ENGINES, "local", None),
        ({"external_cuda_graph": True}, "local", None),
        (MOE | ENGINES | {"cuda_graph_scope": "attn,moe"}, "local", None),
        (MOE | {"enable_cuda_graph": True, "cuda_graph_modules": "moe"}, "local", None),
        (ENGINES | FULL_RECOMPUTE, "none", "recomputed"),
        (WHOLE | FULL_RECOMPUTE, "full_iteration", None),
        (WHOLE | FULL_RECOMPUTE | DROPOUT, "none", "dropout"),
        (WHOLE | {"fp16": True}, "local", "loss scale"),
        (WHOLE | MOE | EP, "local", "each layer has its own"),
        (WHOLE | MOE | EP | {"moe_token_dispatcher_type": "allgather"}, "full_iteration", None),
    ],
)
def test_which_graphs_a_config_gets(monkeypatch, settings, expected, idle):
    with models.installed(), mock.patch.dict(idle_flags, clear=True):
        monkeypatch.setattr(_graphs, "has_gpu", lambda: True)
        config = models.make_config(**DENSE | settings | {"cuda_graph_warmup_steps": 0})
        assert config.cuda_graph_impl == replace(config).cuda_graph_impl == expected
        assert config.cuda_graph_warmup_steps == 1
        assert [idle in flag.note for flag in idle_flags.values()] == ([True] if idle else [])

        with mock.patch.dict("os.environ", TURBOFAN_MIMIC_TE_RNG="1"):
            assert models.make_config(**DENSE | settings).cuda_graph_impl == "none"
        monkeypatch.setattr(_graphs, "has_gpu", lambda: False)
        assert models.make_config(**DENSE | settings).cuda_graph_impl == "none"


@pytest.mark.parametrize("setting", [{"fp16": True}, {"log_num_zeros_in_grad": True}, {"optimizer": "sgd"}])
def test_a_step_that_cannot_be_captured_is_listed(monkeypatch, setting):
    monkeypatch.setattr(_graphs, "has_gpu", lambda: True)
    with models.installed(), mock.patch.dict(idle_flags, clear=True):
        (config := OptimizerConfig(optimizer_cuda_graph=True, **setting)).validate()
        assert (config.optimizer_cuda_graph, list(idle_flags)) == (False, ["--optimizer-cuda-graph"])


def test_a_recompute_rewinds_a_graph_safe_tracker():
    """Such a tracker holds generators where the other holds their states."""
    generator, x = torch.Generator(), torch.ones(8, requires_grad=True)
    with models.megatron_running("cpu"), recorded_graphs(), as_in_a_new_process("cpu", True):
        tensor_parallel.get_cuda_rng_tracker().set_states({"model-parallel-rng": generator})
        y = tensor_parallel.checkpoint(lambda x: x * torch.rand(8, generator=generator), False, x)
        torch.rand(1, generator=generator)
        before = generator.get_state()
        y.sum().backward()
    assert torch.equal(x.grad, y)
    assert torch.equal(generator.get_state(), before)


# ---- Under the launcher


EXPERTS = "--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01"
OVERLAPS = "--overlap-grad-reduce --overlap-param-gather"


@pytest.mark.programs
@pytest.mark.parametrize(
    ("device", "model", "graphs"),
    [
        pytest.param(
            device, model, graphs, marks=[pytest.mark.gpu] * (device == "cuda"), id=f"{device}-{name}"
        )
        for name, model, graphs, devices in [
            (
                "layers",
                f"{EXPERTS} {OVERLAPS} --attention-dropout 0.1 --hidden-dropout 0.1",
                "--cuda-graph-impl transformer_engine --cuda-graph-scope attn moe_router --te-rng-tracker "
                "--optimizer-cuda-graph",
                ("cpu", "cuda"),
            ),
            (
                "iteration",
                f"{OVERLAPS} --fp8-format hybrid --no-create-attention-mask-in-dataloader",
                "--cuda-graph-impl full_iteration",
                ("cuda",),
            ),
        ]
        for device in devices
    ],
)
def test_the_launcher_trains_evaluates_and_resumes_as_it_does_eagerly(device, model, graphs, tmp_path):
    """On the CPU the flags have no effect."""
    from tests.megatron.launcher import TINY, Launch, launch

    flags = f"{TINY} {model} --train-iters 6 --eval-iters 2 --eval-interval 2 --cuda-graph-warmup-steps 1"
    start = partial(Launch, device=device, probe=counting_replays, seconds=60)
    eager, first = launch(
        start(flags), start(f"{flags} {graphs} --save {tmp_path} --save-interval 3"), together=True
    )
    (resumed,) = launch(start(f"{flags} {graphs} --load {tmp_path} --ckpt-step 3"))
    assert list(eager.losses) == [1, 2, 3, 4, 5, 6]
    tolerance = 0 if device == "cpu" else 1e-3  # a graph's rate is in fp32
    assert first.losses == pytest.approx(eager.losses, rel=tolerance)
    assert resumed.losses == pytest.approx({step: first.losses[step] for step in (4, 5, 6)}, rel=tolerance)
    for run in (first, resumed):
        assert bool(run.probes[0]) == (device == "cuda") == ("--cuda-graph-impl has no effect" not in run.log)
        assert "without its CUDA graph" not in run.log
