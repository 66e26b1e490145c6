"""The published recipes under `-m turbofan.megatron`, with only their sizes changed."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")

import torch
from torch.distributed import checkpoint

from tests.megatron.bystanders import calls_of_bystanders
from tests.megatron.launcher import BY_NAME, LIKE_UPSTREAM, MOCK_DATA, STOCK, Launch, launch
from tests.megatron.models import StockLatentAttention, needs_install, relative_error
from tests.megatron.recipes import RECIPES, SMALL, VOCABULARY

MOMENT = "optimizer.state.exp_avg."


def names_in(flags):
    return set(re.findall(r"--[\w-]+", flags))


@pytest.mark.parametrize("name", RECIPES)
def test_shrinking_only_changes_values(name):
    recipe = RECIPES[name]
    published = names_in(f"{recipe.model} {recipe.system}")
    # A recipe may leave these to their defaults, which follow from the sizes.
    implied = {"--kv-channels", "--moe-ffn-hidden-size", "--lr-decay-iters"}
    assert names_in(f"{SMALL} {recipe.small_model} {recipe.small_system}") - published <= implied


def engines_name(key):
    """The local spec stores the norm ahead of experts as if an MLP followed, and MLA's norms apart."""
    key = re.sub(r"\b(q|kv)_layernorm\.", r"linear_\1_up_proj.layer_norm_", key)
    return key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")


def first_moments(folder, step):
    """Adam's, whole and by name, from a checkpoint that was saved under `BY_NAME`."""
    reader = checkpoint.FileSystemReader(folder / f"iter_{step:07}")
    stored = reader.read_metadata().state_dict_metadata
    moments = {key: torch.empty(entry.size) for key, entry in stored.items() if MOMENT in key}
    checkpoint.load(moments, storage_reader=reader, no_dist=True)
    return {engines_name(key.partition(MOMENT)[2]): moment for key, moment in moments.items()}


class ZeroCenteredNorm(torch.nn.RMSNorm):
    """Which the stock layers have only from Apex."""

    def forward(self, x):
        return torch.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


@contextmanager
def stock_layers():
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def norm(kind, config, hidden_size, eps=1e-5, stock=WrappedTorchNorm.__new__):
        if config.layernorm_zero_centered_gamma:
            return ZeroCenteredNorm(hidden_size, eps)
        return stock(kind, config, hidden_size, eps)

    with (
        mock.patch("megatron.core.models.backends.DotProductAttention", StockLatentAttention),
        mock.patch.object(WrappedTorchNorm, "__new__", norm),
    ):
        yield


def assert_last_step_is_stock_megatrons(model, run, folder, tolerance):
    """From the same weights, on Megatron's own layers in bf16, on one rank, on the CPU."""
    stock = folder.with_name("stock")
    flags = f"{model} {STOCK} --load {folder} --ckpt-step 3 --no-load-optim --save {stock} {BY_NAME}"
    (reference,) = launch(Launch(flags, door=False, probe=stock_layers))
    for metric in ("lm loss", "mtp_1 loss", "load_balancing_loss", "seq_load_balancing_loss"):
        found, expected = (each.logged(metric).get(4, 0.0) for each in (run, reference))
        assert found == pytest.approx(expected, rel=0.01), metric
    assert run.logged("grad norm")[4] == pytest.approx(reference.logged("grad norm")[4], rel=tolerance / 2)

    # A step takes the first moment m to 0.9 m + 0.1 g.
    before, after, expected = first_moments(folder, 3), first_moments(folder, 4), first_moments(stock, 4)
    assert after.keys() == expected.keys()
    errors = {key: relative_error(after[key] - 0.9 * before[key], expected[key]) for key in expected}
    # Rounding sends a few of the 128 tokens to other experts.
    limits = {key: 0.3 if re.search("router|experts|fc1.layer_norm", key) else tolerance for key in errors}
    assert not {key: error for key, error in errors.items() if not error < limits[key]}


@needs_install
@pytest.mark.programs
@pytest.mark.parametrize("name", RECIPES)
def test_trains_saves_and_resumes(device, name, tmp_path):
    """It resumes under the other script and, on the CPU, beside Transformer Engine and Apex."""
    recipe = RECIPES[name]
    model = f"{MOCK_DATA} {VOCABULARY} {recipe.model} {SMALL} {recipe.small_model}"
    flags = f"{model} {recipe.system} {recipe.small_system}"
    first, second = tmp_path / "first", tmp_path / "second"
    # Two recipes fine-tune, and so ask to start the optimiser afresh.
    resuming = flags.replace("--no-load-optim --no-load-rng", "")
    elsewhere = {"script": LIKE_UPSTREAM, "beside_engine": device == "cpu", "probe": calls_of_bystanders}
    # Both save at every step, since saving has the ranks agree on delayed scaling's amaxes.
    whole, resumed = launch(
        Launch(f"{flags} --save {first} --load {first} --save-interval 1", recipe.ranks, device),
        Launch(
            f"{resuming} --load {first} --ckpt-step 2 --save {second} {BY_NAME}",
            recipe.ranks,
            device,
            **elsewhere,
        ),
    )
    losses, evaluated = whole.losses, whole.validation_losses
    assert not set().union(*resumed.probes)
    assert list(losses) == [1, 2, 3, 4]
    assert losses[4] < losses[1] - 0.1
    tolerance = 0 if device == "cpu" else 2e-3
    assert resumed.losses == pytest.approx({3: losses[3], 4: losses[4]}, rel=tolerance)
    assert list(evaluated) == ([2, 4] if "--eval-iters 1" in recipe.small_system else [])
    evaluated.pop(2, None)
    assert resumed.validation_losses == pytest.approx(evaluated, rel=tolerance)

    # Dropout and forced routes draw other numbers on other ranks.
    if "--hidden-dropout 0" in flags and "--moe-router-force-load-balancing" not in flags:
        assert_last_step_is_stock_megatrons(model, resumed, second, 0.2 if "--fp8-format" in flags else 0.1)
