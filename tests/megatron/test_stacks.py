"""Stacked experts store what the local spec stores, or after install() what Transformer Engine does.

Megatron's own spec writes the same files as the last release did, and reads them with no help of ours.
"""

import copy
import io
import itertools
import zlib
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, _get_param_groups, get_megatron_optimizer
from megatron.core.transformer.moe.upcycling_utils import upcycle_state_dict

from tests.megatron import models as megatron_models
from tests.megatron import test_engine
from tests.megatron.chains import in_ddp
from tests.megatron.experts import make_experts, needs_stacks, with_biases
from tests.megatron.models import (
    MOE,
    by_expert,
    copy_through_files,
    engine_spec,
    forward_and_backward,
    installed,
    make_config,
    make_model,
    megatron_on_group,
    needs_install,
    stock_spec,
    writers_of_older_releases,
)
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan.megatron import gpt_spec

on_cpu, saved = megatron_models.on_cpu, test_engine.saved
pytestmark = needs_stacks

# No expert's parameter is a multiple of the 64 elements to which the distributed optimizer aligns them.
SMALL = (
    MOE
    | {"hidden_size": 12, "ffn_hidden_size": 10, "num_attention_heads": 2, "kv_channels": 4}
    | {
        "num_moe_experts": 4,
        "num_layers": 1,
        "moe_layer_freq": 1,
        "moe_shared_expert_intermediate_size": None,
    }
    | {"moe_grouped_gemm": True, "add_bias_linear": True}
)
FORMATS = [
    "dp_reshardable",
    "fully_reshardable",
    "dp_zero_gather_scatter",
    "parameter_state",
    "plain",
    "state_dict",
]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def make_gpt(spec, dtype=torch.bfloat16, **settings):
    gpt = make_model(spec, make_config(dtype, **SMALL | settings))
    assert any(weight.dim() == 3 for weight in gpt.parameters()) == (spec is not stock_spec)
    return gpt


def weights_of(gpt):
    return by_expert(dict(gpt.named_parameters()), gpt.decoder.layers[-1].mlp.num_local_experts)


def scrambled(gpt, seed):
    """Each element gets a value of its own, by its name in the local spec."""
    with torch.no_grad():
        for name, weight in weights_of(gpt).items():
            weight.copy_(noise(name, weight, seed))
    return gpt


def noise(name, like, seed):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
    return torch.randn(like.shape, generator=generator) / 8


class Run:
    """`format` may also be "plain", the distributed checkpoint of an optimizer that is not distributed."""

    def __init__(self, gpt, format, bucket_size=None):
        self.gpt, self.format, self.experts = gpt, format, gpt.decoder.layers[-1].mlp.num_local_experts
        options = {"use_distributed_optimizer": format not in ("state_dict", "plain")}
        buckets = {"bucket_size": bucket_size, "overlap_grad_reduce": bucket_size is not None}
        self.model = in_ddp(gpt, grad_reduce_in_fp32=True, **options | buckets)
        dtypes = {"bf16": gpt.config.bf16, "params_dtype": gpt.config.params_dtype}
        adam = OptimizerConfig(lr=1e-2, clip_grad=0.0, **dtypes | options)
        self.optimizer = get_megatron_optimizer(adam, [self.model])

    def step(self, seed, rank=0):
        """With gradients that have the same bits in each spec. The experts' depend on `rank`."""
        gradients = {name: weight.main_grad for name, weight in self.gpt.named_parameters()}
        for name, gradient in by_expert(gradients, self.experts).items():
            gradient.copy_(noise(name, gradient, seed + rank * (".experts." in name)))
        self.optimizer.step()
        return self

    def contents(self):
        """Each weight, main weight and moment, put together from all the ranks that share it."""
        found = {name: weight.detach().clone() for name, weight in self.gpt.named_parameters()}
        for optimizer in self.optimizer.chained_optimizers:
            shared = hasattr(optimizer, "buffers")
            owned = {weight for buffer in optimizer.buffers for weight in buffer.params} if shared else ()
            for name, weight in self.gpt.named_parameters():
                main = getattr(weight, "main_param", weight)
                state = optimizer.optimizer.state.get(main, {}) | {"main": main}
                for moment in ("main", "exp_avg", "exp_avg_sq"):
                    if weight in owned:
                        found[f"{name}:{moment}"] = whole = torch.zeros(weight.numel())
                        if main is not None:
                            held = optimizer._get_model_param_range_map(weight)["param"]
                            whole[held.start : held.end] = state[moment]
                        dist.all_reduce(whole, group=optimizer.data_parallel_group)
                    elif "exp_avg" in state:
                        found[f"{name}:{moment}"] = state[moment].detach().clone()
        assert len(found) == 4 * len(list(self.gpt.parameters()))
        return by_expert(found, self.experts)

    def sharded(self, is_loading):
        model = self.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": self.format, "chained_optim_avoid_prefix": True}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        if self.format not in ("state_dict", "parameter_state"):
            with writers_of_older_releases():
                dist_checkpointing.save(self.sharded(is_loading=False), str(folder))
            return self
        state = {"model": self.gpt.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state, folder / f"{dist.get_rank()}.pt")
        if self.format == "parameter_state":
            self.optimizer.save_parameter_state(folder / f"moments{dist.get_rank()}.pt")
        return self

    def load(self, folder, strict="raise_all"):
        if self.format in ("state_dict", "parameter_state"):
            state = torch.load(folder / f"{dist.get_rank()}.pt")
        else:
            state = dist_checkpointing.load(self.sharded(is_loading=True), str(folder), strict=strict)
        self.gpt.load_state_dict(state["model"], strict=True)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.format == "parameter_state":
            self.optimizer.load_parameter_state(folder / f"moments{dist.get_rank()}.pt")
        return self


def resumes_both_ways(folder, format, bucket_size=None, **settings):
    for number, specs in enumerate(itertools.permutations([stock_spec, gpt_spec])):
        writer, reader = (
            Run(scrambled(make_gpt(spec, **settings), seed), format, bucket_size)
            for seed, spec in enumerate(specs)
        )
        own = dist.get_rank() if "expert_model_parallel_size" in settings else 0
        writer.step(10, own).step(20, own).save(folder / str(number))
        assert_same(reader.load(folder / str(number)).contents(), writer.contents())
        assert_same(reader.step(30).contents(), writer.step(30).contents())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("dp_reshardable", {"num_layers": 2, "bucket_size": 700}),
        *((format, {"dtype": torch.float32}) for format in ("state_dict", "plain")),
        *((format, {"num_moe_experts": 1, "moe_router_topk": 1}) for format in ("state_dict", "plain")),
    ],
    ids=str,
)
def test_a_run_resumes_to_and_from_the_local_spec(on_cpu, tmp_path, format, options):
    with cuda_on_cpu():
        resumes_both_ways(tmp_path, format, moe_router_pre_softmax=True, **options)


def resumes_over_ranks(folder, format, sizes):
    with megatron_on_group(**sizes), cuda_on_cpu():
        resumes_both_ways(folder, format, bucket_size=700, **sizes)


@pytest.mark.parametrize(
    ("format", "sizes"),
    [
        *((format, {}) for format in ("dp_reshardable", "parameter_state", "fully_reshardable")),
        ("dp_reshardable", {"expert_model_parallel_size": 2}),
    ],
    ids=str,
)
def test_it_does_over_ranks_and_buckets(ranks, tmp_path, format, sizes):
    ranks(2).run(resumes_over_ranks, tmp_path, format, sizes)


def test_resumed_training_takes_the_same_steps(on_cpu, tmp_path):
    def train(run):
        run.model.zero_grad_buffer()
        logits = forward_and_backward(run.model)
        run.model.finish_grad_sync()
        run.optimizer.step()
        return logits, run.contents()

    with cuda_on_cpu():
        first, second = (Run(scrambled(make_gpt(gpt_spec), seed), "dp_reshardable") for seed in (0, 1))
        train(first)
        first.save(tmp_path)
        second.load(tmp_path)
        for _ in range(2):
            assert_same(train(second), train(first))


def resharded(folder):
    """Megatron carries no optimizer's state between experts that are split and experts that are not."""
    with megatron_on_group(), writers_of_older_releases():
        gpt = scrambled(make_gpt(gpt_spec, add_bias_linear=False), 0)  # biases need whole experts
        dist_checkpointing.save(gpt.sharded_state_dict(), str(folder))

    by_experts, by_rows = {"expert_model_parallel_size": 2}, {"expert_tensor_parallel_size": 2}
    contents = []
    for number, sizes in enumerate([by_experts, by_rows, by_experts]):
        with megatron_on_group(**sizes), cuda_on_cpu():
            ours, stock = (make_gpt(spec, add_bias_linear=False, **sizes) for spec in (gpt_spec, stock_spec))
            if number < 2:
                assert_same(*(weights_of(test_engine.load(gpt, folder)) for gpt in (ours, stock)))
            run = Run(ours if number else stock, "fully_reshardable")
            run.load(folder / str(number - 1)) if number else run.step(0, 1 + dist.get_rank())
            contents.append(run.save(folder / str(number)).contents())
    assert_same(contents[-1], contents[0])


def test_weights_and_moments_load_into_other_numbers_of_expert_ranks(ranks, tmp_path):
    ranks(2).run(resharded, tmp_path)


def test_other_buckets_are_refused_before_anything_is_loaded(on_cpu, tmp_path):
    with cuda_on_cpu():
        Run(make_gpt(stock_spec), "dp_reshardable", 700).step(0).save(tmp_path)
        run = Run(make_gpt(gpt_spec), "dp_reshardable", 900).step(1)
        before = run.contents()
        with pytest.raises(ValueError, match="in buckets of"):
            run.load(tmp_path, "assume_ok_unexpected")
        assert_same(run.contents(), before)


def test_state_dicts_have_the_local_specs_keys_and_load_both_ways(on_cpu):
    ours, stock = scrambled(make_gpt(gpt_spec), 0), scrambled(make_gpt(stock_spec), 1)
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.load_state_dict(stock.state_dict(), strict=True)
    assert_same(weights_of(ours), weights_of(stock))
    stock.load_state_dict(scrambled(ours, 2).state_dict(), strict=True)
    assert_same(weights_of(stock), weights_of(ours))


def test_a_partial_state_dict_loads_what_it_has_and_names_the_rest(on_cpu):
    ours, stock = (scrambled(make_gpt(spec), seed) for seed, spec in enumerate((gpt_spec, stock_spec)))
    name = "decoder.layers.0.mlp.experts.local_experts.2.linear_fc1.bias"
    state, expected = stock.state_dict(), weights_of(stock) | {name: weights_of(ours)[name].clone()}
    state[name.replace("2", "4")] = state.pop(name)
    assert tuple(ours.load_state_dict(state, strict=False)) == ([name], [name.replace("2", "4")])
    assert_same(weights_of(ours), expected)


def test_a_copy_of_the_model_stores_the_same(on_cpu):
    gpt = make_gpt(gpt_spec)
    shared = {id(group): group for group in dist.distributed_c10d._world.pg_map}
    assert_same(copy.deepcopy(gpt, shared).state_dict(), gpt.state_dict())


@pytest.mark.parametrize("key", [None, "model"])
def test_main_weights_are_taken_from_the_local_specs_state_dict(on_cpu, key):
    stock = scrambled(make_gpt(stock_spec, torch.float32), 1)
    with cuda_on_cpu():
        run = Run(make_gpt(gpt_spec), "dp_reshardable").step(0)
        run.optimizer.reload_model_params({key: stock.state_dict()} if key else stock.state_dict())
        found = run.contents()
    assert_same({name: found[f"{name}:main"] for name in weights_of(stock)}, weights_of(stock))


def test_a_key_for_each_expert_loads_both_ways(on_cpu, tmp_path):
    models = [scrambled(make_gpt(spec), seed) for seed, spec in enumerate((stock_spec, gpt_spec, stock_spec))]
    for gpt in models:
        state = gpt.sharded_state_dict
        gpt.sharded_state_dict = lambda state=state: state(metadata={"singleton_local_shards": True})
    for number, (source, target) in enumerate(itertools.pairwise(models)):
        assert_same(
            weights_of(copy_through_files(source, target, tmp_path / str(number))), weights_of(models[0])
        )


@megatron_on_group()
def sharded_by_fsdp(folder, count):

    def experts(kind, seed):
        with mock.patch("tests.megatron.experts.EXPERTS", count):
            built = with_biases(
                make_experts(
                    kind,
                    add_bias_linear=True,
                    moe_router_topk=1,
                    moe_router_pre_softmax=True,
                    init_method_std=0.1 + seed,
                )
            )
        return fully_shard(built, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu")) if seed == 1 else built

    def whole(state):
        return {name: t if t is None else getattr(t, "full_tensor", t.clone)() for name, t in state.items()}

    stock, ours = experts("stock", 0), experts("stacked", 1)
    dist_checkpointing.save(stock.sharded_state_dict(), str(folder / "0"))
    dist_checkpointing.load(ours.sharded_state_dict(), str(folder / "0"), strict="raise_all")
    assert_same(whole(ours.state_dict()), stock.state_dict())
    assert_same(copy_through_files(ours, experts("stock", 2), folder / "1").state_dict(), stock.state_dict())
    ours.load_state_dict({name: t if t is None else 2 * t for name, t in ours.state_dict().items()})
    assert_same(
        whole(ours.state_dict()), {name: t if t is None else 2 * t for name, t in stock.state_dict().items()}
    )


@pytest.mark.parametrize("count", [1, 3])
def test_stacks_that_fsdp_shards_store_the_same(ranks, tmp_path, count):
    """The second rank has no expert, or fewer than the first. The biases are cut inside an expert."""
    (tmp_path / "0").mkdir()
    ranks(2).run(sharded_by_fsdp, tmp_path, count)


def clipped_over_expert_ranks():
    with megatron_on_group(expert_model_parallel_size=2), installed(), cuda_on_cpu():
        gpt = make_gpt(gpt_spec, torch.float32, expert_model_parallel_size=2)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, clip_grad=1.0), [in_ddp(gpt)])
        replicated, stack = (
            gpt.decoder.final_layernorm.weight,
            gpt.decoder.layers[0].mlp.experts.linear_fc2.weight,
        )
        replicated.main_grad[0], stack.main_grad[1, 2, 3] = 3, (4, 12)[dist.get_rank()]
        norm = optimizer.step()[1]
        (adam,) = (each for each in optimizer.chained_optimizers if replicated in each.optimizer.state)
        return float(norm), adam.optimizer.state[replicated]["exp_avg"][0].item()


@needs_install
def test_the_norm_counts_each_ranks_experts_and_a_replicated_weight_once(ranks):
    assert ranks(2).run(clipped_over_expert_ranks) == [pytest.approx((13, 0.1 * 3 / 13))] * 2


def test_an_optimizer_that_reads_shapes_is_refused(on_cpu):
    with pytest.raises(NotImplementedError, match=r"optimizer='muon'; set moe_grouped_gemm=False"):
        _get_param_groups([make_gpt(gpt_spec)], OptimizerConfig(optimizer="muon"), {})


def test_megatrons_fsdp_is_refused(on_cpu):
    """Its wrapper needs a GPU, and the optimizer knows it by this setting."""
    model = in_ddp(make_gpt(gpt_spec))
    model.ddp_config.use_megatron_fsdp = True
    with pytest.raises(NotImplementedError, match=r"use_megatron_fsdp=True; set moe_grouped_gemm=False"):
        get_megatron_optimizer(OptimizerConfig(lr=1e-2), [model])


# ---- Transformer Engine's names and order


def engines_model(spec=engine_spec, dtype=torch.bfloat16, **settings):
    config = make_config(dtype, **test_engine.COMMON | test_engine.SAVED["qwen3-moe"] | settings)
    return make_model(spec, config)


@needs_install
def test_after_install_a_state_dict_has_the_engines_keys(on_cpu, saved):
    state = test_engine.its_state_dict(saved / "qwen3-moe")
    with installed():
        gpt = engines_model(dtype=torch.float32).eval()
    assert list(gpt.state_dict()) == list(state)
    gpt.load_state_dict(state, strict=True)
    test_engine.assert_gives_its_logits(gpt, saved / "qwen3-moe")
    for spec in (gpt_spec, stock_spec):
        local = engines_model(spec, torch.float32)
        # Megatron's own norms and attention take no _extra_state, as from that library's state dict.
        spare = [name for name in state if name.endswith(("norm._extra_state", "attention._extra_state"))]
        missing, unexpected = local.load_state_dict(gpt.state_dict(), strict=False)
        assert (missing, sorted(unexpected)) == ([], sorted(spare) if spec is stock_spec else [])
        assert_same(weights_of(local), weights_of(gpt))
        gpt.load_state_dict(scrambled(local, 1).state_dict(), strict=True)
        assert_same(weights_of(gpt), weights_of(local))


@needs_install
def test_after_install_a_dense_model_is_upcycled(on_cpu):
    with installed():
        dense = make_model(
            engine_spec, make_config(**SMALL | {"num_moe_experts": None, "moe_grouped_gemm": False})
        )
        stacked, separate = (
            make_model(engine_spec, make_config(**SMALL | {"moe_grouped_gemm": each}))
            for each in (True, False)
        )
    for gpt in (stacked, separate):
        gpt.load_state_dict(upcycle_state_dict([gpt], [dense])["model"], strict=True)
    assert_same(weights_of(stacked), weights_of(separate))


@needs_install
def test_the_engines_run_resumes_with_its_moments(on_cpu, saved, tmp_path):
    folder = saved / "qwen3-moe-run"
    with installed(), cuda_on_cpu():
        run = Run(engines_model(), "dp_reshardable").load(folder, "assume_ok_unexpected")
        found = run.save(tmp_path).contents()
        assert_same(Run(engines_model(), "dp_reshardable").load(tmp_path).contents(), found)
    moments = {local_experts(name): t for name, t in torch.load(folder / "first_moments.pt", "cpu").items()}
    assert len(moments) == len(found) // 4
    for name, moment in by_expert(moments, 4).items():
        assert_same(found[f"{name}:exp_avg"], moment)
        assert_same(found[f"{name}:main"].bfloat16(), found[name])


def local_experts(name):
    head, _, tail = name.partition(".experts.")
    return f"{head}.experts.local_experts.{tail[-1]}.{tail[:-1]}" if tail else name


@needs_install
def test_moments_in_another_order_are_refused(on_cpu, saved, tmp_path):
    refused = pytest.raises(NotImplementedError, match="positions")
    with installed(), cuda_on_cpu():
        with refused:
            Run(engines_model(gpt_spec), "dp_reshardable").load(saved / "qwen3-moe-run")
        Run(engines_model(moe_grouped_gemm=False), "dp_reshardable").step(0).save(tmp_path)
        with refused:
            Run(engines_model(), "dp_reshardable").load(tmp_path)


@needs_install
@pytest.mark.parametrize("held", ["grouped", "ungrouped", "single"])
def test_with_no_record_the_main_weights_tell_how_the_engine_held_its_experts(on_cpu, tmp_path, held):
    """The experts are nearly equal, as after upcycling. With no gate, their layers have one size too."""
    settings = {"gated_linear_unit": False, "num_layers": 1}
    with installed(), cuda_on_cpu():
        gpt = engines_model(moe_grouped_gemm=held != "ungrouped", **settings)
        for name, weight in weights_of(gpt).items():
            weight.data.copy_(noise(name[-17:], weight, 0))
        writer, reader = (Run(each, "dp_reshardable") for each in (gpt, engines_model(**settings)))
        with mock.patch("turbofan.megatron._stacks._layers", ()) if held == "single" else nullcontext():
            state = writer.step(0).sharded(is_loading=False)
        del state["optimizer"]["optimizer"].data["parameter_order"]
        state["model"]["decoder.layers.0.self_attention.linear_proj._extra_state"].data = io.BytesIO()
        dist_checkpointing.save(state, str(tmp_path))
        before, is_ours = reader.step(1).contents(), held == "grouped"
        with nullcontext() if is_ours else pytest.raises(NotImplementedError, match="positions"):
            reader.load(tmp_path, "assume_ok_unexpected")
        assert_same(reader.contents(), writer.contents() if is_ours else before)
