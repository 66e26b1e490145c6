"""`torchrun ... -m turbofan.megatron SCRIPT FLAGS`: the command, its table, and each recipe by its flags."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")
pytest.importorskip("megatron.training", reason="this megatron-core has no launcher")

import torch
from megatron import core

from tests.megatron.launcher import BY_NAME, PRETRAIN, TINY, Launch, launch
from tests.megatron.models import installed, needs_install

pytestmark = [pytest.mark.programs, needs_install]

SMALL = f"{TINY} --seq-length 32 --global-batch-size 2"
MOE = "--num-experts 4 --moe-ffn-hidden-size 128"
FP8 = "--fp8-format hybrid"
MXFP4 = "--fp4-format e2m1 --fp4-recipe mxfp4"


def table_of(log):
    """Each row's text, and for "no effect" the flags."""
    (table,) = re.findall(r"^Turbofan runs on .*:\n((?:  .*\n)+)", log, re.MULTILINE)
    rows = [(line[:17].strip(), line[17:]) for line in table.splitlines()]
    return dict(rows) | {"no effect": [text.split(":")[0] for part, text in rows if part == "no effect"]}


# ---- The command


def python(*arguments, folder):
    command = [sys.executable, "-W", "ignore", "-m", "turbofan.megatron", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


SCRIPT = """
import multiprocessing, pickle, sys
import megatron.beside

class Sample:
    pass

def work(sample):
    sys.exit(0 if type(sample) is Sample else 1)

if __name__ == "__main__":
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    worker = multiprocessing.get_context("spawn").Process(target=work, args=(Sample(),))
    worker.start()
    worker.join()
    print(sys.argv, sys.path[0], __file__, worker.exitcode, TESpecProvider.__module__, sep="\\n")
    print(sys.modules["megatron.core"].__file__)
    sys.exit(7)
"""


def test_a_script_runs_as_python_would_run_it_with_the_megatron_beside_it(tmp_path):
    checkout = tmp_path.resolve() / "Megatron-LM"
    (checkout / "megatron").mkdir(parents=True)
    (checkout / "megatron/beside.py").touch()
    for package in ("core", "training"):
        (checkout / "megatron" / package).symlink_to(Path(core.__file__).parents[1] / package)
    (script := checkout / "train.py").write_text(SCRIPT)
    result = python("Megatron-LM/train.py", "--lr", "a b", "-h", folder=tmp_path)
    assert result.returncode == 7, result.stderr
    assert result.stdout.splitlines()[-6:] == [
        str([str(script), "--lr", "a b", "-h"]),
        *map(str, (checkout, script, 0)),
        "turbofan.megatron._install",
        str(checkout / "megatron/core/__init__.py"),
    ]


def test_a_missing_script_is_named(tmp_path):
    result = python("train.py", folder=tmp_path)
    assert (result.returncode, result.stderr) == (2, "turbofan.megatron: no such file: train.py\n")


@contextmanager
def older_megatron():
    from turbofan._compat.megatron import ENGINES_PROVIDER

    with mock.patch.object(ENGINES_PROVIDER, "applies", False):
        yield


def test_refusals_come_without_a_traceback_and_before_any_model():
    old, refused = launch(
        Launch(SMALL, probe=older_megatron),
        Launch(f"{SMALL} {FP8} --fp8-recipe mxfp8 --qk-clip"),
        check=False,
    )
    assert (old.codes, refused.codes) == ([1], [1])
    assert "needs megatron-core 0.21 or later" in old.log
    assert re.findall(r"^  (--.*?): ", refused.log, re.MULTILINE) == ["--fp8-recipe mxfp8", "--qk-clip"]
    assert not re.search("Traceback|number of parameters", old.log + refused.log)


def test_a_script_that_installs_by_itself_behaves_alike(tmp_path):
    script = tmp_path / "installs.py"
    lines = ["", "import turbofan.megatron", "turbofan.megatron.install()", "main()"]
    script.write_text(PRETRAIN.read_text().replace("\n    main()", "\n    ".join(lines)))
    flags = f"{SMALL} --train-iters 2 {FP8} --fp8-recipe rowwise --fp8-param-gather"
    door, own = launch(Launch(flags), Launch(flags, script=script, door=False))
    assert (own.losses, table_of(own.log)) == (door.losses, table_of(door.log))


# ---- The table


def test_rank_0_prints_what_all_stages_run(device):
    flags = f"{SMALL} {MOE} --moe-layer-freq [0,1] --pipeline-model-parallel-size 2 --train-iters 1 {FP8} "
    flags += "--fp8-recipe blockwise --first-last-layers-bf16 --num-layers-at-end-in-bf16 0 "
    flags += "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend ncclep --delay-wgrad-compute"
    (result,) = launch(Launch(flags, ranks=2, device=device))
    assert "Turbofan runs" not in result.logs[1]
    assert table_of(result.logs[0]) == {
        "attention": "Turbofan, bf16",
        "norms": "Turbofan",
        "linear layers": "Turbofan, bf16; Turbofan, FP8 blockwise (hybrid)",
        "experts": "Turbofan, grouped, FP8 blockwise (hybrid), alltoall dispatcher",
        "loss": "Turbofan, fused with the output layer",
        "optimizer": "Turbofan's Adam",
        "no effect": ["--delay-wgrad-compute", "--moe-token-dispatcher-type flex"],
    }


def test_the_table_names_what_is_not_ours():
    (result,) = launch(Launch(f"{SMALL} {MOE} --transformer-impl local --train-iters 1"))
    table = table_of(result.log)
    assert table["attention"] == "Megatron's DotProductAttention"
    assert table["linear layers"] == "Megatron's RowParallelLinear; Megatron's ColumnParallelLinear"
    assert table["experts"] == "Megatron's SequentialMLP"
    assert table["no effect"] == ["persist_layer_norm", "masked_softmax_fusion"]
    assert (table["norms"], table["optimizer"]) == ("torch's RMSNorm", "Turbofan's Adam")


def test_idle_flags_change_no_loss_and_nothing_that_is_saved(device, tmp_path):
    from megatron.core.dist_checkpointing import load_tensors_metadata

    flags = f"{SMALL} {MOE} {FP8} --fp8-recipe tensorwise --tensor-model-parallel-size 2 --sequence-parallel "
    flags += "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --train-iters 2"
    idle = "--tp-comm-overlap --fp8-param-gather --overlap-moe-expert-parallel-comm --delay-wgrad-compute "
    idle += "--use-transformer-engine-op-fuser --moe-mlp-glu-interleave-size 32 --attention-backend fused "
    idle += "--moe-router-padding-for-fp8 --cpu-offloading-num-layers 1 --te-rng-tracker"
    plain, with_idle = launch(
        Launch(f"{flags} --save {tmp_path}/plain", ranks=2, device=device),
        Launch(f"{flags} {idle} --save {tmp_path}/idle", ranks=2, device=device),
        together=True,
    )
    assert sorted(table_of(with_idle.log)["no effect"]) == sorted(re.findall(r"--\S+", idle))
    assert with_idle.losses == pytest.approx(plain.losses, rel=0 if device == "cpu" else 1e-3)

    def weights(name):
        stored = load_tensors_metadata(str(tmp_path / name / "iter_0000002"))
        return {key: entry.global_shape for key, entry in stored.items() if "optimizer" not in key}

    assert weights("idle") == weights("plain")


# ---- Recipes

RECIPES = {
    f"{FP8} --fp8-recipe tensorwise --fp8-param-gather": "FP8 tensorwise (hybrid)",
    f"--fp8-format e4m3 --fp8-recipe rowwise {MOE}": "FP8 rowwise (e4m3)",
    "--fp8-format e4m3 --fp8-recipe blockwise --fp8-dot-product-attention": "FP8 blockwise (e4m3)",
    f"{FP8} --fp8-amax-history-len 4 --fp8-amax-compute-algo max --ckpt-drop-redundant-extra-state": (
        "FP8 delayed (hybrid)"
    ),
    f"{MXFP4} --mxfp4-backward-precision fp8 {MOE}": "MXFP4 with a backward in FP8",
    f"{MXFP4} --mxfp4-gradient-stochastic-rounding": "MXFP4 with a backward in MXFP4, stochastic rounding",
}


@pytest.mark.parametrize(("flags", "recipe"), RECIPES.items(), ids=RECIPES.values())
def test_each_recipe_is_chosen_by_its_flags_and_resumes(device, flags, recipe, tmp_path):
    first, resumed = launch(
        Launch(f"{SMALL} {flags} --save {tmp_path} --save-interval 2", device=device),
        Launch(f"{SMALL} {flags} --load {tmp_path} --ckpt-step 2", device=device),
    )
    table = table_of(first.log)
    assert table["linear layers"] == f"Turbofan, {recipe}"
    assert (recipe in table.get("experts", "")) == (MOE in flags)
    assert table["attention"] == f"Turbofan, {'FP8' if 'attention' in flags else 'bf16'}"
    assert first.losses[4] < first.losses[1]
    expected = {step: first.losses[step] for step in (3, 4)}
    assert resumed.losses == pytest.approx(expected, rel=0 if device == "cpu" else 0.02)
    assert [path.name for path in tmp_path.rglob("*.*") if b"turbofan.megatron" in path.read_bytes()] == []


def test_experts_in_mxfp4_are_saved_beside_stacked_ones_in_bf16(tmp_path):
    flags = f"{SMALL} {MOE} {MXFP4} --first-last-layers-bf16 --num-layers-at-end-in-bf16 0 --train-iters 2"
    first, resumed = launch(
        Launch(f"{flags} --save {tmp_path} {BY_NAME}"), Launch(f"{flags} --load {tmp_path} --ckpt-step 1")
    )
    assert re.findall("grouped|one by one", table_of(first.log)["experts"]) == ["grouped", "one by one"]
    assert resumed.losses == {2: first.losses[2]}


def test_activations_and_their_gradients_are_saved(tmp_path):
    flags = f"{SMALL} {MOE} --moe-layer-freq [0,1] --train-iters 1 --save {tmp_path}"
    plain, logged = launch(
        Launch(flags), Launch(f"{flags} --save-activations-interval 1 --save-dgrads-interval 1")
    )
    assert logged.losses == pytest.approx(plain.losses, rel=1e-3)
    assert logged.logged("grad norm") == pytest.approx(plain.logged("grad norm"), rel=0.02)
    modules = ["0.self_attention.linear_qkv", "0.mlp.linear_fc2", "1.pre_mlp_layernorm"]
    for kind in ("activations", "dgrads"):
        saved = torch.load(tmp_path / kind / "iter_0000001/mp_rank_00.pth")["model_chunk0"]
        for module in (*modules, "1.mlp.experts.linear_fc1"):
            assert saved[f"decoder.layers.{module}/output0"].any(), (kind, module)


def test_later_tokens_layers_can_stay_in_bf16():
    flags = f"{SMALL} {FP8} --fp8-dot-product-attention --mtp-num-layers 1 --train-iters 1"
    (result,) = launch(Launch(f"{flags} --keep-mtp-in-bf16", probe=precisions))
    assert result.probes[0] == {(False, "fp8"), (True, "16 bits")}


@contextmanager
def precisions():
    """For each layer's attention and linear layers: whether it is for a later token, and its precision."""
    from megatron.core.transformer import TransformerLayer

    layers, found = [], set()
    hook = torch.nn.modules.module.register_module_module_registration_hook
    with hook(lambda owner, *_: layers.append(owner) if isinstance(owner, TransformerLayer) else None):
        yield found
    for layer in layers:
        attention = layer.self_attention
        linears = (attention.linear_qkv, attention.linear_proj, layer.mlp.linear_fc1, layer.mlp.linear_fc2)
        for is_fp8 in (attention.core_attention.fp8, *(hasattr(linear, "recipe") for linear in linears)):
            found.add((layer.is_mtp_layer, "fp8" if is_fp8 else "16 bits"))


@contextmanager
def norms_of_parameters():
    """Each norm that the launcher takes, with the one that float64 gives for the same weights."""
    from megatron.training import training

    stock, pairs = training.calc_params_l2_norm, []

    def both(model, *args, **kwargs):
        squares = sum(weight.main_param.double().square().sum() for weight in model[0].parameters())
        pairs.append((stock(model, *args, **kwargs), squares.sqrt().item()))
        return pairs[-1][0]

    with mock.patch.object(training, "calc_params_l2_norm", both):
        yield pairs


def test_the_parameters_norm_is_right(device):
    flags = f"{SMALL} {MOE} --train-iters 2 --log-params-norm"
    (result,) = launch(Launch(flags, device=device, probe=norms_of_parameters))
    actual, expected = zip(*result.probes[0], strict=True)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_logits_in_fp32_are_not_rounded_to_16_bits(device):
    from megatron.core.tensor_parallel import layers

    x, weight, bias = (
        torch.randn(*shape, device=device).bfloat16() for shape in [(5, 2, 64), (40, 64), [40]]
    )
    with installed():
        y = layers._linear_forward(x, weight, bias, torch.float32)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(y, expected.float(), rtol=1e-4, atol=1e-4)
    flags = f"{SMALL} --train-iters 2"
    plain, wide = launch(
        Launch(flags, device=device), Launch(f"{flags} --output-logit-dtype fp32", device=device)
    )
    assert table_of(wide.log)["loss"] == "Turbofan, after the output layer"
    assert wide.losses == pytest.approx(plain.losses, rel=2e-3)
