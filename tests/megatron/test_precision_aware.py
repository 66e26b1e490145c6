"""The precision-aware optimizer on our Adam: against Megatron's plain one, its memory and its checkpoints."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata
from megatron.core.optimizer import OptimizerConfig

from tests.megatron import flags, test_optimizer
from tests.megatron.models import installed, megatron_on_group
from tests.megatron.test_optimizer import (
    BF16,
    DISTRIBUTED,
    DYNAMIC_SCALE,
    EXPERTS,
    FP16,
    FP32,
    Operators,
    Run,
    running,
)
from tests.optim.reference import joined
from turbofan.megatron import _optimizer

pytestmark = test_optimizer.needs_install
on_device, on_cpu = test_optimizer.on_device, test_optimizer.on_cpu

NAMES = ("master_param", "exp_avg", "exp_avg_sq")
AWARE = DISTRIBUTED | {"use_precision_aware_optimizer": True}
IN_BF16 = AWARE | {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
IN_FP16 = AWARE | {"exp_avg_dtype": FP16, "exp_avg_sq_dtype": FP16}
# Each with the bytes of state for a 16-bit parameter's element. Under an FP8 recipe other than delayed,
# Megatron keeps the master weights.
CASES = {
    "remainders": (AWARE, 10),
    "bf16": (IN_BF16 | {"wide_grads": False}, 6),
    "whole masters": (IN_BF16 | {"store_param_remainders": False}, 8),
    "fp16": (IN_FP16 | {"main_params_dtype": FP16}, 6),
    "fp16 parameters": (IN_FP16 | DYNAMIC_SCALE | {"dtype": FP16, "wide_grads": False}, 8),
    "Megatron's masters, bf16": (IN_BF16 | {"fp8_recipe": "blockwise", "wide_grads": False}, 8),
    "Megatron's masters, fp16": (IN_FP16 | {"fp8_recipe": "blockwise"}, 8),
}
FORMATS = ["dp_reshardable", "fully_reshardable", "dp_zero_gather_scatter", "file"]


def plain(settings):
    return {name: settings[name] for name in settings if "_dtype" not in name and "aware" not in name}


def held(run):
    """The master weights, the first moments and the second, each end to end in fp32."""

    def decoded(param, state, name):
        values, scales = state.get(name, param), state.get(f"{name}_scales")
        if values.dtype == torch.int16:
            return joined(param, values)
        return values.float() * (1 if scales is None else scales.repeat_interleave(128)[: len(values)])

    for member in run.members:
        getattr(member.optimizer, "finish_loading", lambda: None)()  # as a step or a save does first
    states = [(p, member.optimizer.state[p]) for member in run.members for p in member.get_parameters()]
    return [torch.cat([decoded(p.detach(), state, name).detach() for p, state in states]) for name in NAMES]


def trained(run, *seeds, **options):
    reports, _, weights = run.train(*seeds, **options)
    return reports, held(run), torch.cat([weight.float().flatten() for weight in weights])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compare_with_plain(device, settings, prepare=lambda run: None):
    """Megatron's own step with torch's Adam, on the same gradients."""
    results, overflow = [], 2 if "hysteresis" in settings else None
    for is_ours in (True, False):
        with running(device, is_ours):
            run = Run(device, **settings if is_ours else plain(settings))
            assert {type(member.optimizer) is _optimizer.Adam for member in run.members} == {is_ours}
            prepare(run)
            results.append(trained(run, 1, 2, 3, overflow=overflow))
    (reports, state, weights), expected = results
    torch.testing.assert_close(reports, expected[0], rtol=1e-5, atol=0)
    assert reports[:, 0].tolist() == [1, not overflow, 1]
    # Each of three steps rounds by less than the last place, and moves a weight by at most about lr.
    error = 3 * {FP32: 1e-5, BF16: 2**-7, FP16: 2**-10}[settings.get("exp_avg_dtype", FP32)]
    in_master = 3 * 2**-10 if "main_params_dtype" in settings else 1e-6
    torch.testing.assert_close(state[1:], expected[1][1:], rtol=error, atol=1e-10)
    torch.testing.assert_close(state[0], expected[1][0], rtol=in_master, atol=error * 2e-2)
    torch.testing.assert_close(weights, expected[2], rtol=2**-7 + in_master, atol=error * 2e-2)


@pytest.mark.parametrize("case", CASES)
def test_steps_match_the_plain_optimizers(on_device, case):
    compare_with_plain(on_device, CASES[case][0])


def reload_other_weights(run):
    run.train(4)
    for weight in run.gpt.parameters():
        weight.data.fill_(0.5)
    run.optimizer.reload_model_params()


def offload_and_restore(run):
    run.train(4)
    run.optimizer.offload_to_cpu()
    run.optimizer.restore_from_cpu()


@pytest.mark.parametrize(
    "prepare",
    [
        test_optimizer.clip_a_group_apart,
        test_optimizer.step_the_member,
        lambda run: run.members[0].optimizer.register_step_pre_hook(lambda *_: None),  # so none is deferred
        reload_other_weights,
        offload_and_restore,
    ],
)
def test_other_ways_to_step(on_device, prepare):
    compare_with_plain(
        on_device, AWARE | {"store_param_remainders": prepare is not reload_other_weights}, prepare
    )


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_of_state_and_the_passes(on_device, case):
    settings, expected = CASES[case]
    with running(on_device, True):
        run = Run(on_device, log_num_zeros_in_grad=False, **settings)
        run.optimizer.load_state_dict(run.optimizer.state_dict())  # whose placeholders must not stay
        run.train(1)
        with Operators() as operators:
            run.optimizer.step()
    (member,) = run.members
    tensors = [*member.get_parameters(), *(t for s in member.optimizer.state.values() for t in s.values())]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.dim()}
    for weight in run.gpt.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    elements = sum(weight.numel() for weight in run.gpt.parameters())
    assert sum(storages.values()) / elements == pytest.approx(expected, abs=0.125)
    if "hysteresis" not in settings:
        ours = [name for name in operators.names if "turbofan" in name]
        assert ours == ["turbofan::_scan_gradients", "turbofan::_adamw"]
        assert not {"aten::_local_scalar_dense", "aten::copy_", "aten::_to_copy"} & set(operators.names)


def save(run, folder, format):
    if format != "file":
        dist_checkpointing.save(run.state(False, format), str(folder))
        return
    torch.save({"model": run.gpt.state_dict(), "optimizer": run.optimizer.state_dict()}, folder / "state")
    run.optimizer.save_parameter_state(folder / "parameters")


def load(run, folder, format, model_first=True):
    if format == "file":
        loaded = torch.load(folder / "state", weights_only=False)
    else:
        loaded = dist_checkpointing.load(run.state(True, format), str(folder))
    if model_first:
        run.gpt.load_state_dict(loaded["model"])
    run.optimizer.load_state_dict(loaded["optimizer"])
    if format == "file":
        run.optimizer.load_parameter_state(folder / "parameters")
    run.gpt.load_state_dict(loaded["model"])
    return run


def with_gloo(run):
    """Two formats ask for that group."""
    for member in run.members:
        member.data_parallel_group_gloo = dist.new_group(
            dist.get_process_group_ranks(member.data_parallel_group),
            backend="gloo",
            use_local_synchronization=True,
        )
    return run


def resumes_with_the_same_bits(device, folder, format, settings):
    make = (
        (lambda: Run(device, **settings))
        if "reshardable" in format
        else lambda: with_gloo(Run(device, **settings))
    )
    with running(device, True):
        first = make()
        first.train(1, 2)
        save(first, folder, format)
        second = load(make(), folder, format)
        assert_same(held(second), held(first))
        assert_same(trained(second, 3, 4), trained(first, 3, 4))


@pytest.mark.parametrize(
    ("case", "format"),
    [(case, FORMATS[0]) for case in CASES] + [(case, f) for case in ("bf16", "fp16") for f in FORMATS[1:]],
)
def test_a_resumed_run_has_the_same_bits(on_device, tmp_path, case, format):
    """With stacked experts."""
    resumes_with_the_same_bits(on_device, tmp_path, format, CASES[case][0] | {"model": EXPERTS})


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("bf16", (torch.int16, FP32)),
        ("whole masters", (FP32, FP32)),
        ("fp16", (FP32, FP32)),
        ("Megatron's masters, bf16", (FP32, BF16)),
    ],
)
def test_the_default_format_has_transformer_engines_dtypes(on_cpu, tmp_path, case, expected):
    with running("cpu", True):
        save(Run(**CASES[case][0]), tmp_path, FORMATS[0])
    stored = {key: t.dtype for key, t in load_tensors_metadata(str(tmp_path)).items() if "bfloat16" in key}
    found = {key.rpartition(".")[2]: dtype for key, dtype in stored.items()}
    assert found == {"param": expected[0], "exp_avg": expected[1], "exp_avg_sq": expected[1]}


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(
    ("saver", "loader"), [(IN_BF16, DISTRIBUTED), (DISTRIBUTED, AWARE), (IN_BF16, CASES["whole masters"][0])]
)
@pytest.mark.parametrize("rate", [0.0, 1e-2])
def test_a_run_changes_its_precision(on_cpu, tmp_path, saver, loader, rate, model_first):
    """At a rate of 0 every remainder is 0, and every gain a whole number."""
    with running("cpu", True):
        first = Run(lr=rate, **saver)
        first.train(1, 2)
        save(first, tmp_path, FORMATS[0])
        second = load(Run(lr=rate, **loader), tmp_path, FORMATS[0], model_first)
        second.state(False, FORMATS[0])
    torch.testing.assert_close(held(second), held(first), rtol=2**-23, atol=0)


@pytest.mark.parametrize("loader", [IN_BF16, DISTRIBUTED])
def test_remainders_that_were_gathered_as_floats(on_cpu, tmp_path, loader):
    """Megatron stores Transformer Engine's so in the formats that it gathers."""
    with running("cpu", True):
        first = Run(**IN_BF16)
        first.train(1, 2)
        with mock.patch("turbofan.megatron._precision_aware._saves_remainders", mock.Mock(get=lambda: True)):
            save(first, tmp_path, FORMATS[1])
        second = load(Run(**loader), tmp_path, FORMATS[1])
        assert_same(trained(second, 3)[1][0], trained(first, 3)[1][0])


def test_fp16_moments_without_their_scales_are_refused(on_cpu, tmp_path):
    with running("cpu", True):
        first = Run(**DISTRIBUTED)
        first.train(1)
        for state in first.members[0].optimizer.state.values():
            state["exp_avg"] = (state["exp_avg"] * (32752 / state["exp_avg"].abs().max())).half()
        save(first, tmp_path, FORMATS[0])
        with pytest.raises(ValueError, match="without their scales"):
            load(Run(**CASES["Megatron's masters, fp16"][0]), tmp_path, FORMATS[0])


def test_a_copy_of_adam_keeps_its_formats(on_cpu):
    with running("cpu", True):
        run = Run(**IN_FP16)
        run.train(1)
    adam = run.members[0].optimizer
    twin = copy.deepcopy(adam)
    twin.load_state_dict(adam.state_dict())
    assert_same(twin.state_dict()["state"], adam.state_dict()["state"])


def on_ranks(device, folder, sizes, model):
    with megatron_on_group(device, **sizes):
        model = sizes | model | {"num_layers": 1}
        compare_with_plain(device, CASES["bf16"][0] | {"model": model})
        for number, (case, format) in enumerate([("bf16", FORMATS[0]), ("fp16", FORMATS[1])]):
            resumes_with_the_same_bits(
                device, folder / str(number), format, CASES[case][0] | {"model": model}
            )


@pytest.mark.parametrize(
    ("sizes", "model"), [({}, EXPERTS), ({"expert_model_parallel_size": 2}, EXPERTS)], ids=["dp", "ep"]
)
def test_two_ranks(ranks, device, tmp_path, sizes, model):
    for name in "01":
        (tmp_path / name).mkdir()
    ranks(2, device).run(on_ranks, device, tmp_path, sizes, model)


def tied_weights_stay_equal(device, folder):
    sizes = {"pipeline_model_parallel_size": 2}
    settings = IN_BF16 | {"model": sizes | {"num_layers": 2, "pipeline_dtype": BF16}, "is_tied": True}
    with megatron_on_group(device, **sizes), running(device, True):
        first = Run(device, **settings)
        draw = first.draw_gradients

        def draw_and_share(*args):
            draw(*args)
            dist.all_reduce(first.gpt.shared_embedding_or_output_weight().main_grad)

        first.draw_gradients = draw_and_share
        first.train(1, 2, 3)
        own = first.gpt.shared_embedding_or_output_weight().detach().float()
        dist.all_reduce(both := own.clone())
        assert torch.equal(both, 2 * own)
        save(first, folder, FORMATS[0])
        assert_same(held(load(Run(device, **settings), folder, FORMATS[0])), held(first))


def test_tied_weights_on_two_stages(ranks, device, tmp_path):
    ranks(2, device).run(tied_weights_stay_equal, device, tmp_path)


def test_the_parameters_norm_has_every_weight(on_cpu):
    from megatron.training.utils import common_utils

    with running("cpu", True):
        run = Run(**IN_BF16)
        settings = mock.Mock(**{"ddp.use_megatron_fsdp": False, "model.transformer.bf16": True})
        with mock.patch.multiple(common_utils, get_args=lambda: None, get_run_config=lambda: settings):
            norm = common_utils.calc_params_l2_norm(run.model)
    counted = [w.detach().double().flatten() for w in run.gpt.parameters() if not getattr(w, "shared", False)]
    assert norm == pytest.approx(torch.cat(counted).norm().item(), rel=2**-8)


def test_the_launchers_flags():
    with installed():
        _, run = flags.launch(
            "--use-precision-aware-optimizer --main-grads-dtype bf16 "
            "--exp-avg-dtype bf16 --exp-avg-sq-dtype fp16"
        )
        adam = run.optimizer
        assert (adam.exp_avg_dtype, adam.exp_avg_sq_dtype, adam.store_param_remainders) == (BF16, FP16, True)
        assert not run.ddp.grad_reduce_in_fp32
        with pytest.raises(NotImplementedError, match=r"(?s)--exp-avg-dtype bf16.*--exp-avg-sq-dtype bf16"):
            flags.launch("--use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8")
        with pytest.raises(NotImplementedError, match="exp_avg_dtype"):
            OptimizerConfig(exp_avg_dtype=torch.uint8, **AWARE).validate()
        with pytest.raises(AssertionError, match="only supported with adam"):
            OptimizerConfig(optimizer="sgd", **AWARE).validate()
