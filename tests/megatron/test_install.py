"""`install()`: Transformer Engine's specs are built from our modules, with that library's names and order."""

import copy
import sys
from functools import partial

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.bert import bert_layer_specs
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerLayer

from tests.megatron import models as megatron_models
from tests.megatron import test_engine
from tests.megatron.models import (
    MODELS,
    RMS,
    SWIGLU,
    copy_through_files,
    engine_spec,
    forward_and_backward,
    installed,
    local_name,
    logits_and_gradients,
    make_config,
    make_model,
    needs_install,
    relative_error,
    roughen,
    stock_spec,
    writers_of_older_releases,
)
from tests.megatron.test_engine import COMMON, SAVED, assert_gives_its_logits, its_state_dict, load, selective
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan._compat import megatron as rows
from turbofan.megatron import (
    Float8ColumnParallelLinear,
    TurboColumnParallelLinear,
    TurboLocalAttention,
    TurboNorm,
    gpt_spec,
    install,
)

on_cpu, saved = megatron_models.on_cpu, test_engine.saved

pytestmark = needs_install

ENGINE = {"transformer_impl": "transformer_engine"}
LLAMA = RMS | SWIGLU | {"kv_channels": 16, "num_query_groups": 2}
BIASED = {"gated_linear_unit": True, "kv_channels": 16}


@pytest.fixture
def after_install(on_cpu):
    with installed():
        yield


def test_calling_it_again_does_nothing_and_it_poses_as_no_package(request):
    request.addfinalizer(install.cache_clear)
    before = dict(sys.modules)
    with installed(install):
        once = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
        install()
        assert gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec is once
        assert not {name.partition(".")[0] for name in sys.modules.keys() - before} & {
            "transformer_engine",
            "apex",
        }
    assert gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec is not once


def test_it_names_its_floor(monkeypatch):
    monkeypatch.setattr(rows.ENGINES_PROVIDER, "applies", False)
    with pytest.raises(RuntimeError, match=r"needs megatron-core 0\.21 or later.*gpt_spec"):
        install()


def build(name, dtype=torch.float32, spec=engine_spec, **settings):
    config = make_config(dtype, **COMMON | SAVED[name] | ENGINE | settings)
    gpt = GPTModel(config, spec(config), 64, 12, position_embedding_type="rope", parallel_output=False)
    return gpt.to(dtype).eval()


@pytest.mark.parametrize("name", SAVED)
def test_parameters_have_its_names_and_order_and_its_weights_load(after_install, saved, name):
    def but_experts(names):
        return [name for name in names if ".experts." not in name and not name.endswith("_extra_state")]

    state, model = its_state_dict(saved / name), build(name)
    assert but_experts(dict(model.named_parameters())) == but_experts(state)
    model.load_state_dict(state, strict=True)
    assert_gives_its_logits(model, saved / name)
    assert_gives_its_logits(load(build(name), saved / name, strict="raise_all"), saved / name)


@pytest.mark.parametrize(
    "settings",
    [MODELS["qk_layernorm"], BIASED, LLAMA, MODELS["moe"], MODELS["mla"]],
    ids=["not gated", "biases", "llama", "moe", "mla"],
)
def test_either_naming_loads_the_others_weights_and_matches_stock(on_cpu, tmp_path, settings):
    stock = roughen(make_model(stock_spec, make_config(**settings)))
    expected = logits_and_gradients(stock)
    with installed():
        config = make_config(**settings | ENGINE)
        for route, copy_weights in {
            "state dict": lambda source, target, _: target.load_state_dict(source.state_dict(), strict=True),
            "files": copy_through_files,
        }.items():
            ours, local = make_model(engine_spec, config), make_model(gpt_spec, config)
            copy_weights(stock, ours, tmp_path / route / "there")
            copy_weights(ours, local, tmp_path / route / "back")
            torch.testing.assert_close(list(local.parameters()), list(stock.parameters()), rtol=0, atol=0)
        actual = logits_and_gradients(ours)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if relative_error(actual[name], expected[name]) > 2e-5] == []


def test_a_layers_spec_builds_what_the_blocks_does(after_install):
    config = make_config(**LLAMA | ENGINE, qk_layernorm=True)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True)
    alone, block = make_model(lambda _: spec, config), make_model(engine_spec, config)
    assert list(map(type, alone.modules())) == list(map(type, block.modules()))
    assert isinstance(alone.decoder.final_layernorm, TurboNorm)


def test_berts_spec_is_ours(after_install):
    spec = bert_layer_specs.get_bert_layer_with_transformer_engine_spec()
    attention = TransformerLayer(make_config(**ENGINE, qk_layernorm=True), spec.submodules).self_attention
    assert isinstance(attention.core_attention, TurboLocalAttention)
    assert isinstance(attention.q_layernorm, TurboNorm)
    assert isinstance(attention.linear_qkv, TurboColumnParallelLinear)


def test_the_config_chooses_each_layers_precision(after_install):
    fp8 = {"fp8": "e4m3", "fp8_recipe": "blockwise", "first_last_layers_bf16": True}
    layers = make_model(engine_spec, make_config(**LLAMA | fp8, num_layers=3)).decoder.layers
    linears = [layer.mlp.linear_fc1 for layer in layers]
    assert [isinstance(linear, Float8ColumnParallelLinear) for linear in linears] == [False, True, False]
    assert (linears[1].recipe, linears[1].format) == ("blockwise", "e4m3")


@pytest.mark.parametrize(("setting", "value"), [("fp4", "e2m1"), ("use_te_activation_func", True)])
def test_what_would_change_the_model_is_refused(after_install, setting, value):
    with pytest.raises(NotImplementedError, match=rf"install\(\) does not support {setting}="):
        make_model(engine_spec, megatron_models.config_with(setting, value))


@pytest.mark.parametrize("spec", [engine_spec, gpt_spec])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_fp8_gives_the_same_under_every_kind_of_recompute(after_install, spec, recipe):
    def second_step(**settings):
        config = make_config(**LLAMA | copy.deepcopy(settings), fp8="hybrid", fp8_recipe=recipe)
        assert config.recompute_modules == settings.get("recompute_modules", ["core_attn"])
        gpt = make_model(spec, config)
        forward_and_backward(gpt)
        torch.optim.SGD(gpt.parameters(), 0).step()
        gpt.zero_grad()
        return logits_and_gradients(gpt)

    expected = second_step()
    for settings in (
        MODELS["full_recompute"],
        MODELS["full_recompute"] | {"recompute_method": "block"},
        *map(selective, ["core_attn", "layernorm", "mlp"]),
    ):
        actual = second_step(**settings)
        assert [name for name in expected if relative_error(actual[name], expected[name]) > 1e-5] == [], (
            settings
        )


@pytest.mark.parametrize("fp8", [None, "hybrid"])
def test_multi_token_prediction_is_built_like_the_model(on_cpu, fp8):
    def losses_and_gradients(spec, use_engine, **settings):
        config = make_config(**LLAMA, mtp_num_layers=1, init_method_std=0.04, **settings)
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec(config).layer_specs[-1], use_engine)
        gpt = make_model(spec, config, mtp_block_spec=mtp, parallel_output=True)
        tokens, mask = test_engine.TOKENS, megatron_models.causal_mask(12)
        loss = gpt(tokens, torch.arange(12).expand(2, -1), mask, labels=tokens, loss_mask=torch.ones(2, 12))
        loss.sum().backward()
        return {"loss": loss} | {local_name(name): weight.grad for name, weight in gpt.named_parameters()}

    expected = losses_and_gradients(stock_spec, False)
    with installed():
        actual = losses_and_gradients(engine_spec, True, fp8=fp8, **ENGINE)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < (0.25 if fp8 else 2e-5), name


class Run:
    """By default with the distributed optimizer."""

    def __init__(self, gpt, format="dp_reshardable", is_distributed=True):
        options = {"use_distributed_optimizer": is_distributed}
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options)
        self.gpt, self.model = gpt.train(), DistributedDataParallel(gpt.config, buffers, gpt)
        adam = OptimizerConfig(lr=1e-2, bf16=gpt.config.bf16, params_dtype=gpt.config.params_dtype, **options)
        self.optimizer = get_megatron_optimizer(adam, [self.model])
        self.metadata = {"distrib_optim_sharding_type": format}

    def state(self, is_loading):
        weights = self.gpt.sharded_state_dict()
        optimizer = self.optimizer.sharded_state_dict(weights, is_loading, metadata=self.metadata)
        return {"model": weights, "optimizer": optimizer}

    def step(self):
        self.model(test_engine.TOKENS, None, None).float().square().sum().backward()
        self.model.finish_grad_sync()
        self.optimizer.step()
        return self

    def step_and_save(self, folder):
        self.step()
        with writers_of_older_releases():
            dist_checkpointing.save(self.state(False), str(folder))
        return self

    def load(self, folder):
        state = dist_checkpointing.load(self.state(True), str(folder))
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return self

    def moments(self):
        states = self.optimizer.chained_optimizers[0].optimizer.state
        return {local_name(name): states[p.main_param]["exp_avg"] for name, p in self.gpt.named_parameters()}


@pytest.mark.parametrize("writer", [engine_spec, gpt_spec])
@pytest.mark.parametrize("format", ["dp_reshardable", "fully_reshardable"])
def test_optimizer_state_in_the_other_order_is_placed_or_refused(after_install, tmp_path, writer, format):
    make = partial(build, "llama", torch.bfloat16, normalization="LayerNorm", add_bias_linear=True)
    with cuda_on_cpu():
        expected = Run(make(writer), format).step_and_save(tmp_path).moments()
        for reader in (engine_spec, gpt_spec):
            run = Run(make(reader), format)
            if reader is writer or format == "fully_reshardable":
                torch.testing.assert_close(run.load(tmp_path).moments(), expected, rtol=0, atol=0)
                continue
            before = [weight.clone() for weight in run.gpt.parameters()]
            with pytest.raises(NotImplementedError, match=r"positions.*fully_reshardable"):
                run.load(tmp_path)
            torch.testing.assert_close(list(run.gpt.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "is_distributed"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)]
)
@pytest.mark.parametrize(("writer", "reader"), [(engine_spec, gpt_spec), (gpt_spec, engine_spec)])
def test_plain_optimizer_state_is_refused_beside_weights_of_other_names(
    after_install, tmp_path, writer, reader, dtype, is_distributed
):
    def new_run(spec):
        return Run(build("llama", dtype, spec), is_distributed=is_distributed)

    refused = partial(pytest.raises, NotImplementedError, match=r"positions.*another spec")
    with cuda_on_cpu():
        first = new_run(writer).step()
        weights, state = first.gpt.state_dict(), first.optimizer.state_dict()
        run = new_run(reader)
        run.gpt.load_state_dict(weights)
        with refused():
            run.optimizer.load_state_dict(state)
        if is_distributed:
            first.optimizer.save_parameter_state(tmp_path / "moments")
            with refused():
                run.optimizer.load_parameter_state(tmp_path / "moments")
        run.step().optimizer.load_state_dict(run.optimizer.state_dict())
        with refused():  # the other way round
            run.gpt.load_state_dict(weights)

        other = new_run(writer)
        other.gpt.load_state_dict(run.gpt.state_dict())
        other.gpt.load_state_dict(weights)
        other.optimizer.load_state_dict(state)


def test_its_own_optimizer_state_is_in_our_order(after_install, saved):
    """Each main weight lands in the place of the weight that it rounds to."""
    with cuda_on_cpu():
        run = Run(build("llama", torch.bfloat16, fp8="hybrid")).load(saved / "llama-fp8-run")
    for name, weight in run.gpt.named_parameters():
        assert torch.equal(weight.main_param.bfloat16(), weight.flatten()), name
