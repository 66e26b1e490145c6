"""After install(), a run of Transformer Engine's resumes with its optimizer, and can go back.

The last tests need that package. The others go by a record of what it stores, which engine.py wrote.
"""

import inspect
import json
import lzma
import pickle
from argparse import Namespace
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from tests.megatron import models as megatron_models
from tests.megatron import test_engine

if not megatron_models.CAN_INSTALL:
    pytest.skip("install() needs megatron-core 0.21", allow_module_level=True)

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import validation
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factories

from tests.megatron import engine
from tests.megatron.engine import MODELS, RECORD, STEPS, Run, assert_has_marked_state, build, keys_of
from tests.megatron.models import (
    MLA,
    copy_through_files,
    engine_spec,
    forward_and_backward,
    installed,
    logits_and_gradients,
    make_config,
    make_model,
    megatron_on_group,
    relative_error,
)
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan.megatron import gpt_spec

on_cpu, saved = megatron_models.on_cpu, test_engine.saved
needs_engine = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")

LAYOUTS = json.loads(lzma.decompress(RECORD.read_bytes()))
OPTIMIZER = "optimizer.distributed.dp_group_idx_0"
MXFP4 = {"fp4": "e2m1", "fp4_recipe": "mxfp4"}


@pytest.fixture
def after_install(on_cpu):
    with installed(), cuda_on_cpu():
        yield


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def without_record(state):
    for shard in engine.nested_values(state["optimizer"]):
        if isinstance(shard, ShardedObject) and isinstance(shard.data, dict):
            shard.data.pop("parameter_order", None)


def assert_resumes(writer, reader, folder, **options):
    reader.load(folder, **options)
    assert_same(reader.weights(), writer.weights())
    assert_has_marked_state(reader.gpt, reader.optimizer)


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in MODELS), ("gpt-oss", MXFP4)],
    ids=str,
)
def test_we_store_and_read_everything_where_it_does(after_install, tmp_path, name, settings):
    layout = LAYOUTS[name]
    writer, reader = (Run(build(MODELS[name] | settings), seed=seed) for seed in (0, 1))
    assert keys_of(writer.gpt) == {part: layout[part] for part in ("state_dict", "checkpoint")}

    weights = writer.save(tmp_path, without_record).weights()
    stored = dist_checkpointing.load_plain_tensors(str(tmp_path))
    buckets = {f"{OPTIMIZER}.{key}.exp_avg": size for key, size, _ in layout["buckets"].values()}
    assert {key: len(t) for key, t in stored.items() if key.endswith(".exp_avg")} == buckets
    for parameter, (key, _, offset) in layout["buckets"].items():
        weight = weights[parameter].flatten()
        assert torch.equal(stored[f"{OPTIMIZER}.{key}.exp_avg"][offset:][: len(weight)], weight / 64), (
            parameter
        )
    assert_resumes(writer, reader, tmp_path)


@pytest.mark.parametrize("format", ["fully_reshardable", "parameter_state", "plain", "state_dict"])
@pytest.mark.parametrize("name", ["gpt-oss, delayed", "gpt-oss, single weight", "deepseek, joined"])
def test_the_other_formats_resume(after_install, tmp_path, name, format):
    writer, reader = (Run(build(MODELS[name]), format, seed) for seed in (0, 1))
    assert_resumes(writer.save(tmp_path), reader, tmp_path)


def test_a_file_of_moments_has_its_buffers_and_resumes_without_fp8_weights(after_install, tmp_path):
    name = "deepseek, fp8 weights"
    writer = Run(build(MODELS[name]), "parameter_state").save(tmp_path)
    stored, weights = torch.load(tmp_path / "moments0.pt"), writer.weights()
    sizes = {key: size for key, size, _ in LAYOUTS[name]["buckets"].values()}
    for parameter, (key, _, offset) in LAYOUTS[name]["buckets"].items():
        buffer, dtype, _ = key.split(".")
        stem, _, number = key.rpartition("_")
        start = offset + sum(sizes[f"{stem}_{earlier}"] for earlier in range(int(number)))
        moments = stored[int(buffer.removeprefix("gbuf_idx_"))][dtype.removeprefix("dtype_")]["exp_avg"]
        assert torch.equal(moments[start:][: weights[parameter].numel()], weights[parameter].flatten() / 64)
    assert_resumes(writer, Run(build(MODELS[name] | {"fp8_param": False}), "parameter_state", 1), tmp_path)


@pytest.mark.parametrize("format", ["dp_reshardable", "parameter_state", "plain", "state_dict"])
def test_adams_step_is_stored_as_its_own_adam_has_it(after_install, format):
    run = Run(build(MODELS["gpt"]), format)
    engine.mark_state(run.optimizer)
    adam = run.optimizer.state_dict()["optimizer"]
    groups = {
        (type(group["step"]), group["step"], group["bias_correction"]) for group in adam["param_groups"]
    }
    assert groups == {(int, STEPS, True)}
    assert not any("step" in state for state in adam.get("state", {}).values())
    assert_has_marked_state(run.gpt, run.optimizer)


# ---- Orders that we cannot place

OTHER_ORDERS = [
    ("gpt-oss, delayed", {"moe_grouped_gemm": False}),
    ("gpt-oss, single both", {"moe_single_grouped_weight": False, "moe_single_grouped_bias": False}),
    ("deepseek, joined", {"mla_down_proj_fusion": False}),
]


@pytest.mark.parametrize("format", ["dp_reshardable", "parameter_state"])
@pytest.mark.parametrize(("name", "change"), OTHER_ORDERS, ids=[name for name, _ in OTHER_ORDERS])
def test_state_in_another_order_is_refused(after_install, tmp_path, name, change, format):
    """With one bucket, and sizes that need no padding, nothing else would notice."""
    sizes = dict.fromkeys(["hidden_size", "moe_ffn_hidden_size", "q_lora_rank"], 64)
    sizes = sizes | {"kv_lora_rank": 64} if "deepseek" in name else {k: 64 for k in list(sizes)[:2]}
    for number, pair in enumerate([({}, change), (change, {})]):
        with mock.patch.object(engine, "BUCKET_SIZE", 10**8):
            writer, reader = (Run(build(MODELS[name] | sizes | each), format) for each in pair)
        writer.save(tmp_path / str(number), without_record)
        with pytest.raises(NotImplementedError, match="positions"):
            reader.load(tmp_path / str(number))


@pytest.mark.parametrize("was_set", [True, False])
def test_a_change_of_fp8_param_gather_is_refused_by_name(after_install, tmp_path, was_set):
    writer, reader = (
        Run(build(MODELS["llama, fp8 weights"] | {"fp8_param": is_set}), seed=is_set)
        for is_set in (was_set, not was_set)
    )
    writer.save(tmp_path, without_record)
    before = reader.weights()
    with pytest.raises(ValueError, match=f"saved {'with' if was_set else 'without'} --fp8-param-gather"):
        reader.load(tmp_path)
    assert_same(reader.weights(), before)


@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        ({}, True),
        ({"moe_single_grouped_weight": True}, False),
        ({"mla_down_proj_fusion": True}, False),
        (None, False),
    ],
    ids=str,
)
def test_without_main_weights_the_saved_arguments_tell(after_install, tmp_path, arguments, fits):
    """Its precision-aware optimizer keeps only their last 16 bits, as integers."""

    def as_remainders(state):
        without_record(state)
        apply_factories(state)

        def to_integers(shard):
            if getattr(shard, "key", "").endswith(".param"):
                shard.data, shard.dtype = shard.data.to(torch.int16), torch.int16
            return shard

        dict_list_map_inplace(to_integers, state)
        if arguments is not None:
            state["args"] = Namespace(
                transformer_impl="transformer_engine", moe_grouped_gemm=True, **arguments
            )

    Run(build(MODELS["deepseek"])).save(tmp_path, as_remainders)
    request = Run(build(MODELS["deepseek"])).sharded(is_loading=True)
    with nullcontext() if fits else pytest.raises(NotImplementedError, match="positions"):
        assert "optimizer" in dist_checkpointing.load(request, str(tmp_path))


# ---- Delayed scaling


def test_its_delayed_run_goes_on_with_exact_scales(after_install, saved):
    """Its histories are not read. With none, each operand is scaled by its own amax, so nothing saturates."""

    def first_step(recipe):
        settings = test_engine.COMMON | test_engine.SAVED["llama"] | {"fp8": "hybrid", "fp8_recipe": recipe}
        gpt = make_model(engine_spec, make_config(torch.bfloat16, **settings))
        forward_and_backward(gpt)  # which leaves a history of other weights
        gpt.zero_grad()
        state = dist_checkpointing.load({"model": gpt.sharded_state_dict()}, str(saved / "llama-fp8-run"))
        assert state["model"]["decoder.layers.0.self_attention.linear_proj._extra_state"].numel() > 1000
        gpt.load_state_dict(state["model"], strict=True)
        return logits_and_gradients(gpt)

    assert_same(first_step("delayed"), first_step("tensorwise"))


def histories_of(gpt):
    return {name: t.clone() for name, t in gpt.named_buffers() if name.endswith("amax_history")}


@pytest.mark.parametrize("name", ["gpt-oss, delayed", "deepseek, joined"])
def test_our_histories_are_kept_where_it_sees_a_pickled_none(after_install, tmp_path, name):
    first, second, third = (build(MODELS[name]) for _ in range(3))
    for name, history in first.named_buffers():
        if name.endswith("amax_history"):
            history.uniform_()
    state = first.state_dict()
    states = [t for name, t in state.items() if name.endswith("_extra_state") and t is not None and t.numel()]
    assert {pickle.loads(t.numpy().tobytes()) for t in states} == {None}
    second.load_state_dict(state, strict=True)
    assert_same(histories_of(second), histories_of(first))
    assert_same(histories_of(copy_through_files(first, third, tmp_path)), histories_of(first))


def test_histories_pass_between_the_namings(after_install, tmp_path):
    config = make_config(**engine.SIZES | MODELS["gpt-oss, delayed"])
    models = [make_model(spec, config) for spec in (gpt_spec, engine_spec, gpt_spec)]
    forward_and_backward(models[0])
    copy_through_files(copy_through_files(*models[:2], tmp_path / "there"), models[2], tmp_path / "back")
    assert all(history.any() for history in histories_of(models[0]).values())
    assert_same(histories_of(models[2]), histories_of(models[0]))


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss, delayed", "gpt-oss, single both"])
def test_main_weights_are_taken_from_a_plain_state_dict(after_install, name):
    source, run = (Run(build(MODELS[name]), seed=seed) for seed in (0, 1))
    run.optimizer.reload_model_params({"model": source.gpt.state_dict()})
    mains = [[weight.main_param for weight in each.gpt.parameters()] for each in (run, source)]
    assert_same(*mains)


# ---- Over ranks


def latent_gradients(folder, settings):
    def results(gpt):
        tokens, positions = test_engine.TOKENS, torch.arange(12).expand(2, -1)
        gpt(tokens, positions, None, labels=tokens).sum().backward()
        for weight in gpt.parameters():
            if getattr(weight, "sequence_parallel", False) and gpt.config.sequence_parallel:
                torch.distributed.all_reduce(weight.grad)
        return gpt

    def make(**sizes):
        config = make_config(**MLA | settings | sizes, transformer_impl="transformer_engine")
        return make_model(engine_spec, config, parallel_output=True)

    def with_gradients_for_weights(gpt):
        for weight in gpt.parameters():
            weight.data.copy_(weight.grad)
        return gpt

    with installed():
        with megatron_on_group():
            whole = make(sequence_parallel=False)
            dist_checkpointing.save(whole.sharded_state_dict(), str(folder))
            expected = with_gradients_for_weights(results(whole))
        with megatron_on_group(tensor_model_parallel_size=2):
            split = test_engine.load(make(tensor_model_parallel_size=2), folder)
            shapes = {
                name: weight.shape for name, weight in split.named_parameters() if "v_down_proj.w" in name
            }
            (folder / "gradients").mkdir(exist_ok=True)
            state = with_gradients_for_weights(results(split)).sharded_state_dict()
            dist_checkpointing.save(state, str(folder / "gradients"))
        with megatron_on_group():
            actual = test_engine.load(make(sequence_parallel=False), folder / "gradients")
    errors = list(map(relative_error, actual.parameters(), expected.parameters()))
    return max(errors), set(shapes.values())


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("splits_tokens", [False, True])
def test_mla_has_its_down_projections_and_one_ranks_gradients(ranks, tmp_path, is_joined, splits_tokens):
    settings = {"mla_down_proj_fusion": is_joined, "sequence_parallel": splits_tokens}
    for error, shapes in ranks(2).run(latent_gradients, tmp_path, settings):
        assert error < 1e-4
        assert shapes == {(40 if is_joined else 48, 64)}


def resumes_over_ranks(folder, name, format, sizes):
    with megatron_on_group(**sizes), installed(), cuda_on_cpu():
        settings = MODELS[name] | sizes | {"num_moe_experts": 4}
        own = torch.distributed.get_rank()
        writer, reader = (Run(build(settings), format, seed) for seed in (0, 1 + own))
        assert_resumes(writer.save(folder, without_record), reader, folder)


@pytest.mark.parametrize(
    ("format", "sizes"),
    [("dp_reshardable", {}), ("parameter_state", {}), ("dp_reshardable", {"expert_model_parallel_size": 2})],
    ids=str,
)
def test_fp8_weights_state_resumes_over_ranks(ranks, tmp_path, format, sizes):
    ranks(2).run(resumes_over_ranks, tmp_path, "deepseek, fp8 weights", format, sizes)


# ---- With Transformer Engine


@needs_engine
@pytest.mark.parametrize("name", MODELS)
def test_the_record_is_true(on_cpu, name):
    assert engine.describe(name) == LAYOUTS[name]


def there_and_back(folder, name, format, sizes):
    """It loads by Megatron's own functions, without our wrappers."""
    settings = MODELS[name] | sizes | ({"num_moe_experts": 4} if sizes else {})
    stock_load = inspect.unwrap(dist_checkpointing.load)
    compare = "_determine_missing_and_unexpected_keys"
    with engine.engine_on_cpu(), cuda_on_cpu():
        first = Run(build(settings), format).save(folder / "there", without_record)
        assert engine.is_engines(first.gpt.decoder.layers[0].self_attention.linear_proj)
    with installed(), cuda_on_cpu():
        ours = Run(build(settings), format, seed=1)
        assert not any(map(engine.is_engines, ours.gpt.modules()))
        assert_resumes(first, ours, folder / "there")
        ours.save(folder / "back")
    stock_compare = mock.patch.object(validation, compare, inspect.unwrap(getattr(validation, compare)))
    with engine.engine_on_cpu(), cuda_on_cpu(), stock_compare:
        assert_resumes(first, Run(build(settings), format, seed=2), folder / "back", load=stock_load)


@needs_engine
@pytest.mark.parametrize("format", ["dp_reshardable", "fully_reshardable", "plain", *engine.IN_FILES])
@pytest.mark.parametrize("name", [name for name in MODELS if "fp8 weights" not in name])
def test_a_run_goes_there_and_back(on_cpu, tmp_path, name, format):
    if ("single" in name or "joined" in name) and format in ("fully_reshardable", "plain"):
        pytest.skip("Megatron cannot save these layers of that library's in a format that goes by name")
    if name == "gpt-oss, single both" and format == "state_dict":
        pytest.skip("a plain optimizer's state of a single bias has another shape here, and raises")
    there_and_back(tmp_path, name, format, {})


def there_and_back_over_ranks(folder, name, sizes):
    with megatron_on_group(**{size: ranks for size, ranks in sizes.items() if size.endswith("size")}):
        there_and_back(folder, name, "dp_reshardable", sizes)


@needs_engine
@pytest.mark.parametrize("name", ["deepseek", "deepseek, joined"])
@pytest.mark.parametrize(
    "sizes",
    [{"expert_model_parallel_size": 2}, {"tensor_model_parallel_size": 2, "sequence_parallel": True}],
    ids=["experts", "tensors"],
)
def test_it_does_over_ranks(ranks, tmp_path, name, sizes):
    ranks(2).run(there_and_back_over_ranks, tmp_path, name, sizes)
