"""Coming from Transformer Engine: its checkpoints load, and our specs never call on it.

megatron-core 0.21 and Transformer Engine 2.21 wrote tests/data/transformer-engine.tar.xz. Beside each
checkpoint are the model's logits for TOKENS, in fp32, and the names and shapes in its `state_dict()`.
"""

import copy
import dataclasses
import pickle
import re
import sys
import tarfile
from contextlib import nullcontext

import numpy
import pytest
import torch

from tests import ROOT

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MLA,
    MODELS,
    MOE,
    RMS,
    SWIGLU,
    copy_through_files,
    logits_and_gradients,
    make_config,
    make_model,
    megatron_on_group,
    roughen,
    stock_spec,
)
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan._compat.megatron import MEGATRON
from turbofan.megatron import TurboFloat8LocalSpecProvider, TurboMXFP4LocalSpecProvider, gpt_spec

on_cpu = megatron_models.on_cpu

TOKENS = torch.arange(24).view(2, 12) * 7 % 64
COMMON = (
    RMS | SWIGLU | {"hidden_size": 32, "ffn_hidden_size": 32, "num_attention_heads": 2, "kv_channels": None}
)
EXPERTS = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 16,
    "moe_grouped_gemm": MEGATRON.release >= (0, 19),
    "moe_token_dispatcher_type": "allgather",
    "qk_layernorm": True,
}
SAVED = {
    "llama": {"num_query_groups": 1},
    "qwen3-moe": EXPERTS | {"num_query_groups": 1},
    "deepseek": EXPERTS
    | dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"], 16)
    | {
        "multi_latent_attention": True,
        "qk_pos_emb_head_dim": 8,
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": 16,
        "moe_router_score_function": "sigmoid",
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with tarfile.open(ROOT / "tests" / "data" / "transformer-engine.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    if MEGATRON.release < (0, 19):  # which looks there for what is not sharded
        for checkpoint in folder.iterdir():
            torch.save({}, checkpoint / "common.pt")
    return folder


def build(name, provider=None, dtype=torch.float32, **settings):
    config = make_config(dtype, **COMMON | SAVED[name] | settings)
    spec = gpt_spec(config, provider)
    return (
        GPTModel(config, spec, 64, 12, position_embedding_type="rope", parallel_output=False).to(dtype).eval()
    )


def assert_gives_its_logits(model, folder):
    expected = torch.from_numpy(numpy.load(folder / "logits.npy"))
    torch.testing.assert_close(model(TOKENS, None, None), expected, rtol=0, atol=1e-4)


def load(model, folder, **options):
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder), **options))
    return model


@pytest.mark.parametrize("strict", ["assume_ok_unexpected", "log_unexpected", "raise_all"])
@pytest.mark.parametrize("name", SAVED)
def test_its_distributed_checkpoint_gives_its_logits(on_cpu, saved, name, strict):
    if strict == "raise_all" and MEGATRON.release < (0, 19):
        pytest.skip("this release does not know the key common_state")
    assert_gives_its_logits(load(build(name), saved / name, strict=strict), saved / name)


def loads_over_ranks(folder, sizes):
    with megatron_on_group(**sizes):
        model = load(build(folder.name, **sizes), folder)
        assert_gives_its_logits(model, folder)


@pytest.mark.parametrize(
    ("name", "size"),
    [("qwen3-moe", "expert_model_parallel_size"), ("deepseek", "expert_model_parallel_size")],
)
def test_its_distributed_checkpoint_loads_over_ranks(ranks, saved, name, size):
    ranks(2).run(loads_over_ranks, saved / name, {size: 2})


def its_state_dict(folder):
    """From the stored tensors, in which experts, and layers that are alike, are stacked."""
    stored, state = dist_checkpointing.load_plain_tensors(str(folder)), {}
    for line in (folder / "state_dict_keys.txt").read_text().splitlines():
        name = key = line.split()[0]
        index = []
        if name.endswith("_extra_state"):
            state[name] = torch.empty(0, dtype=torch.uint8)
            continue
        if expert := re.fullmatch(r"(.*experts\.)(linear_fc.\.weight)(\d)", key):
            key, index = f"{expert[1]}experts.{expert[2]}", [int(expert[3])]
        if key not in stored and (layer := re.fullmatch(r"(decoder\.layers\.)(\d)\.(.*)", key)):
            key, index = layer[1] + layer[3], [int(layer[2]), *index]
        state[name] = stored[key][tuple(index)]
    return state


@pytest.mark.parametrize("name", SAVED)
def test_its_state_dict_gives_its_logits(on_cpu, saved, name):
    model, state = build(name), its_state_dict(saved / name)
    names = list(state)
    model.load_state_dict(state, strict=True)
    assert list(state) == names
    assert_gives_its_logits(model, saved / name)


def test_a_weight_under_neither_name_is_still_missing(on_cpu, saved):
    state = its_state_dict(saved / "deepseek")
    del state["decoder.layers.1.self_attention.linear_kv_up_proj.layer_norm_weight"]
    assert build("deepseek").load_state_dict(state, strict=False).missing_keys == [
        "decoder.layers.1.self_attention.kv_layernorm.weight"
    ]


@pytest.mark.parametrize("model", ["moe", "mla"])
def test_we_still_save_under_the_local_specs_keys(on_cpu, tmp_path, model):
    ours, stock = (make_model(spec, make_config(**MODELS[model])) for spec in (gpt_spec, stock_spec))
    keys = [{name: shard.key for name, shard in gpt.sharded_state_dict().items()} for gpt in (ours, stock)]
    assert keys[0] == keys[1]
    copy_through_files(roughen(stock), ours, tmp_path)
    torch.testing.assert_close(list(ours.parameters()), list(stock.parameters()), rtol=0, atol=0)


def test_its_fp8_run_gives_its_weights_but_no_optimizer_state_out_of_order(on_cpu, saved):
    folder, options = saved / "llama-fp8-run", {"use_distributed_optimizer": True}
    with cuda_on_cpu():
        gpt = build("llama", TurboFloat8LocalSpecProvider("delayed"), torch.bfloat16)
        model = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(**options), gpt)
        adam = OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16, **options)
        weights, metadata = gpt.sharded_state_dict(), {"distrib_optim_sharding_type": "dp_reshardable"}
        state = get_megatron_optimizer(adam, [model]).sharded_state_dict(weights, True, metadata=metadata)
        before = [weight.clone() for weight in gpt.parameters()]
        with pytest.raises(NotImplementedError, match=r"positions.*--no-load-optim"):
            dist_checkpointing.load({"model": weights, "optimizer": state}, str(folder))
        torch.testing.assert_close(list(gpt.parameters()), before, rtol=0, atol=0)
        gpt.load_state_dict(dist_checkpointing.load({"model": weights}, str(folder))["model"])
    assert not any(map(torch.equal, gpt.parameters(), before))


@pytest.fixture
def engine_is_forbidden(monkeypatch):
    """Megatron's ways into Transformer Engine, whether or not that is installed."""

    def enter(config, *_, is_init=False, **__):
        switches = (config.fp8_param, config.fp4_param) if is_init else (config.fp8, config.fp4)
        assert not any(switches), "this would be its autocast"
        return nullcontext()

    doors = dict.fromkeys(["get_fp8_context", "get_fp4_context"], enter)
    doors |= dict.fromkeys(
        ["te_checkpoint", "set_save_original_input"], lambda *_, **__: pytest.fail("called it")
    )
    for name, module in list(sys.modules.items()):
        for door in doors.keys() & vars(module).keys() if name.startswith("megatron.core.") else []:
            monkeypatch.setattr(module, door, doors[door])


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="plain"),
        pytest.param(MODELS["full_recompute"], id="layers recomputed"),
        pytest.param(selective("layernorm", "mlp"), id="norms recomputed"),
        pytest.param(MLA | selective("layernorm", "mla_up_proj"), id="mla"),
        pytest.param(MOE | selective("layernorm", "moe", "shared_experts"), id="moe"),
        pytest.param(
            selective("layernorm") | {"first_last_layers_bf16": True, "num_layers": 3}, id="bf16 ends"
        ),
        pytest.param(MODELS["full_recompute"] | {"mtp_num_layers": 1}, id="multi-token"),
    ],
)
@pytest.mark.parametrize(
    ("switches", "provider"),
    [
        (
            {"fp8": "e4m3", "fp8_recipe": "tensorwise"},
            TurboFloat8LocalSpecProvider("tensorwise", format="e4m3"),
        ),
        ({"fp8": "hybrid", "fp8_recipe": "delayed"}, TurboFloat8LocalSpecProvider("delayed")),
        ({"fp4": "e2m1"}, TurboMXFP4LocalSpecProvider()),
    ],
    ids=["tensorwise", "delayed", "fp4"],
)
def test_a_switch_in_the_config_is_as_good_as_the_provider(
    on_cpu, engine_is_forbidden, switches, provider, settings
):
    def results(config, provider):
        spec, options = gpt_spec(config, provider), {}
        if config.mtp_num_layers:
            options = {"mtp_block_spec": get_gpt_mtp_block_spec(config, spec, use_transformer_engine=True)}
        gpt = make_model(lambda _: spec, config, parallel_output=True, **options)
        positions, counts = torch.arange(12).expand(2, -1), torch.ones(2, 12)
        loss = gpt(TOKENS, positions, None, labels=TOKENS, loss_mask=counts)
        loss.sum().backward()
        return loss, [weight.grad for weight in gpt.parameters()]

    config = make_config(**RMS | {"kv_channels": 16} | settings)
    switched = copy.copy(config)
    vars(switched).update(switches)  # after the config's own checks, some of which want Transformer Engine
    actual = results(switched, provider if "fp4" in switches else None)
    torch.testing.assert_close(actual, results(config, provider), rtol=0, atol=0)
    assert all(getattr(switched, name) == value for name, value in switches.items())


def test_settings_made_after_the_build_reach_the_layers(on_cpu):
    config = make_config(fp8="hybrid")
    gpt = make_model(gpt_spec, config)
    config.bias_dropout_fusion = True
    assert gpt.config is config
    assert gpt.decoder.layers[0].config.bias_dropout_fusion


def test_a_layers_config_can_be_copied_and_pickled(on_cpu):
    config = make_config(fp8="hybrid")
    view = make_model(gpt_spec, config).decoder.layers[0].config
    for twin in (copy.copy(view), copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        twin.hidden_dropout = 0.5
        assert (twin.fp8, vars(twin)["fp8"], config.hidden_dropout) == (None, "hybrid", 0.0)
    assert type(dataclasses.replace(view, hidden_dropout=0.5)) is type(config)


def test_a_layer_under_config_fp8_compiles_as_one_graph(on_cpu, fresh_compiler):
    gpt = make_model(gpt_spec, make_config(**RMS, fp8="hybrid", fp8_recipe="tensorwise", num_layers=1))
    expected = logits_and_gradients(gpt)["logits"]
    compiled = torch.compile(gpt.decoder.layers[0].forward, fullgraph=True, backend="eager")
    gpt.decoder.layers[0].forward = torch.compiler.set_stance("default")(compiled)
    torch.testing.assert_close(logits_and_gradients(gpt)["logits"], expected)
