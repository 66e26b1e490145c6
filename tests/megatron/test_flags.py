"""The tables of flags, against Megatron's own parser and checks. Nothing here builds a model."""

import functools
import inspect
import pickle
import re
from argparse import ArgumentParser
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from unittest import TestCase, mock

import pytest

pytest.importorskip("megatron.core")

import torch.nn.functional as F
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

import turbofan.megatron
from tests import ROOT
from tests.megatron.flags import launch
from tests.megatron.models import installed, needs_install
from turbofan._compat import look_up
from turbofan.megatron._flags import HONOURED, IDLE, REFUSED
from turbofan.megatron._launcher import RefusedFlags, idle_flags

pytestmark = [needs_install, pytest.mark.filterwarnings("ignore")]

DENSE = "--swiglu"
TP = f"{DENSE} --tensor-model-parallel-size 2 --sequence-parallel"
PP = f"{DENSE} --pipeline-model-parallel-size 2"
MOE = f"{DENSE} --num-experts 4 --expert-model-parallel-size 2 --moe-shared-expert-intermediate-size 64"
FP8 = f"{MOE} --fp8-format e4m3 --fp8-recipe blockwise"
FP4 = f"{DENSE} --fp4-format e2m1"
MXFP4 = f"{FP4} --fp4-recipe mxfp4"
FLEX = "--moe-token-dispatcher-type flex"
OVERLAP = "--overlap-moe-expert-parallel-comm"
AWARE = f"{DENSE} --use-precision-aware-optimizer"
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --grad-reduce-in-bf16"

# For each row that needs more than its name, a run without it and the flags that bring it in.
IDLE_RUNS = {
    "--tp-comm-overlap": (TP, "--tp-comm-overlap"),
    "--symmetric-ar-type": (TP, "--symmetric-ar-type two_shot"),
    "--ep-overlap-early-attn-memory-release": (MOE, f"{OVERLAP} --ep-overlap-early-attn-memory-release"),
    "--delay-wgrad-compute": (f"{MOE} --overlap-grad-reduce", f"{OVERLAP} --delay-wgrad-compute"),
    "--defer-embedding-wgrad-compute": (PP, "--defer-embedding-wgrad-compute"),
    "--fp4-param-gather": (MXFP4, "--fp4-param-gather"),
    FLEX: (MOE, f"{FLEX} --moe-flex-dispatcher-backend ncclep"),
    "--moe-router-fusion": (f"{MOE} --transformer-impl local", "--moe-router-fusion"),
    "--moe-megakernel-backend": (MOE, "--moe-megakernel-backend mok"),
    "--cpu-offloading-num-layers": (DENSE, "--cpu-offloading-num-layers 2"),
    "--fine-grained-activation-offloading": (
        MOE,
        "--fine-grained-activation-offloading --offload-modules moe_act "
        "--fine-grained-offloading-buffer-size-gib 1",
    ),
    "--use-te-activation-func": (f"{DENSE} --no-bias-swiglu-fusion", "--use-te-activation-func"),
    "--rmsnorm-impl": (DENSE, "--rmsnorm-impl liger"),
    "--flash-attention-version": (DENSE, "--flash-attention-version 3"),
    "--attention-backend": (DENSE, "--attention-backend fused"),
    "--moe-mlp-glu-interleave-size": (MOE, "--moe-mlp-glu-interleave-size 32"),
    "--moe-shared-expert-glu-interleave-size": (
        MOE,
        "--use-grouped-gemm-for-shared-expert --moe-shared-expert-glu-interleave-size 32",
    ),
    "--save-tokens-per-expert-interval": (MOE, "--save-tokens-per-expert-interval 1"),
    "--fp8-interval": (FP8, "--fp8-interval 2"),
    "--fp8-margin": (FP8, "--fp8-margin 1"),
}
REFUSED_RUNS = {
    "--fp4-recipe nvfp4": (FP4, ""),
    "--fp4-recipe custom": (FP4, "--fp4-recipe custom"),
    "--fp8-quantizer-factory": (FP8, "--fp8-quantizer-factory a.b"),
    "--fp4-quantizer-factory": (MXFP4, "--fp4-quantizer-factory a.b"),
    "--mxfp4-backward-precision": (DENSE, "--mxfp4-backward-precision fp8"),
    "--te-precision-config-file": (FP8, "--te-precision-config-file precision.yaml"),
    "--moe-dispatch-fwd-dtype": (MOE, "--moe-dispatch-fwd-dtype mxfp8"),
    "--moe-combine-bwd-dtype": (MOE, "--moe-combine-bwd-dtype mxfp8"),
    "--moe-expert-rank-capacity-factor": (MOE, "--moe-expert-rank-capacity-factor 1.5"),
    "--moe-single-grouped-weight": (f"{MOE} --fp8-format hybrid", "--moe-single-grouped-weight"),
    "--moe-single-grouped-bias": (f"{MOE} {MXFP4}", "--moe-single-grouped-bias"),
    "--use-te-activation-func": ("", "--use-te-activation-func"),
    "--experimental-attention-variant": (DENSE, "--experimental-attention-variant gdn"),
    "--hybrid-layer-pattern": (DENSE, "--hybrid-layer-pattern K-*-"),
    "--wide-residual": (DENSE, "--wide-residual 2"),
    "--heterogeneous-layers-config-path": (DENSE, "--heterogeneous-layers-config-path blocks.json"),
    "--keep-mtp-in-bf16": (f"{FP8} --spec turbofan.megatron layer_spec", "--keep-mtp-in-bf16"),
    "--tensor-parallel-num-weight-shards": (DENSE, "--tensor-parallel-num-weight-shards 2"),
    "--expert-tensor-parallel-num-weight-shards": (MOE, "--expert-tensor-parallel-num-weight-shards 2"),
    "--context-parallel-size": (f"{DENSE} --dataloader-inter-document-masking", "--context-parallel-size 2"),
    "--dynamic-context-parallel": (DENSE, "--dynamic-context-parallel"),
    "--exp-avg-dtype fp8": (AWARE, "--exp-avg-dtype fp8"),
    "--exp-avg-sq-dtype fp8": (AWARE, "--exp-avg-sq-dtype fp8"),
    "--use-precision-aware-optimizer": (f"{DENSE} {FSDP}", "--use-precision-aware-optimizer"),
    "--optimizer": (MOE, "--optimizer muon"),
    "--use-megatron-fsdp": (MOE, FSDP),
}
KITCHENS = {"--kitchen-config-file", "--kitchen-recipe-number"}  # which the parser has only beside Kitchen


def typed(rows):
    rows = [row for row in rows if row.name.startswith("--") and row.name not in KITCHENS]
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@pytest.fixture(scope="module", autouse=True)
def after_install():
    with installed():
        yield


@pytest.fixture(autouse=True)
def as_a_new_process():
    with mock.patch.dict(idle_flags, clear=True):
        yield


def settings_of(flags):
    """All that the run's configs hold, but for functions."""
    _, run = launch(flags, ranks=2)
    parts = {"model": run.model.transformer, "ddp": run.ddp, "optimizer": run.optimizer, "rng": run.rng}
    return {
        (part, name): value
        for part, config in (parts | {"checkpoint": run.checkpoint}).items()
        for name, value in vars(config).items()
        if not callable(value)
    }


settings_without = functools.cache(settings_of)


@typed(IDLE)
def test_an_idle_flag_is_accepted_and_leaves_no_trace_in_the_run(row):
    run, flags = IDLE_RUNS.get(row.name, (FP8, row.name))
    expected, actual = settings_without(run), settings_of(f"{run} {flags}")
    assert row.name in idle_flags
    differences = {name for part, name in actual if actual[part, name] != expected[part, name]}
    assert differences <= ({*row.off, "persist_layer_norm"} if row.stays else set())


@typed(REFUSED)
def test_a_refusals_remedy_works(row):
    if "context-parallel" in row.name and look_up("megatron.core.utils:tex"):
        pytest.skip("Transformer Engine splits packed sequences")
    if "precision-aware" in row.name and look_up("transformer_engine.pytorch.optimizers:FusedAdam"):
        pytest.skip("Transformer Engine's Adam takes it")
    run, flags = REFUSED_RUNS.get(row.name, (FP8, row.name))
    launch_on_two = functools.partial(launch, ranks=2, connections="8" if "fsdp" in run + flags else "1")
    with pytest.raises(RefusedFlags) as refusal:
        launch_on_two(f"{run} {flags}")
    (line,) = str(refusal.value).splitlines()[1:]
    assert line.startswith(f"  {row.name}: ")
    remedy = re.search(r"Pass (.*)\.$|Leave it out\.$", line)[1]
    remedy = remedy and remedy.replace("with * in their place", "*-*-")
    launch_on_two(f"{run} {flags} {remedy}" if remedy else run)


def test_one_message_has_every_refusal_ahead_of_megatrons_own():
    offending = ["--fp8-recipe mxfp8", "--qk-clip", "--log-max-attention-logit", "--enable-mhc-connections"]
    with pytest.raises(RefusedFlags) as refusal:
        launch(f"{FP8} --tp-comm-overlap --fp8-param-gather {' '.join(offending)}", ranks=2)
    assert re.findall(r"^  (.*?): ", str(refusal.value), re.MULTILINE) == offending


def test_megatrons_fsdp_is_not_asked_for_the_fusion_that_needs_transformer_engine():
    _, run = launch(f"{DENSE} {FSDP}", ranks=2, connections="8")
    assert not run.model.transformer.gradient_accumulation_fusion
    assert list(idle_flags) == ["gradient_accumulation_fusion"]


def test_a_scripts_defaults_count_as_flags():
    with pytest.raises(RefusedFlags, match="--moe-expert-rank-capacity-factor"):
        launch(MOE, ranks=2, args_defaults={"moe_expert_rank_capacity_factor": 1.5})
    args, _ = launch(TP, ranks=2, args_defaults={"symmetric_ar_type": "two_shot"})
    assert args.symmetric_ar_type is None


def test_a_checkpoints_arguments_count_as_flags():
    def resume(**saved):
        args, _ = launch(MOE, ranks=2)
        found = {"args": pickle.loads(pickle.dumps(args)), "checkpoint_version": 3.0, "iteration": 1}
        vars(found["args"]).update(saved)
        with mock.patch("megatron.training.checkpointing._load_base_checkpoint") as read:
            read.return_value = found, "", False, None
            return launch(f"{DENSE} --load folder --use-checkpoint-args")[1].model.transformer

    assert resume(moe_single_grouped_weight=True).num_moe_experts == 4
    assert list(idle_flags) == ["--moe-single-grouped-weight"]
    with pytest.raises(RefusedFlags, match="--moe-shortcut-connection"):
        resume(moe_shortcut_connection=True)


def test_what_is_honoured_passes_every_check_and_stays_set():
    _, run = launch(
        f"{FP8} --transformer-impl transformer_engine --moe-grouped-gemm --moe-permute-fusion "
        "--moe-router-fusion --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --rotary-interleaved "
        "--first-last-layers-bf16 --recompute-granularity full --recompute-method block "
        "--recompute-num-layers 1 --sequence-packing-scheduler dp_balanced --max-seqlen-per-dp-cp-rank 32 "
        "--calculate-per-token-loss --use-varlen-dataset",
        ranks=2,
    )
    config = run.model.transformer
    switches = [
        "apply_rope_fusion",
        "gradient_accumulation_fusion",
        "moe_permute_fusion",
        "moe_router_fusion",
    ]
    assert all(getattr(config, name) for name in [*switches, "moe_grouped_gemm", "first_last_layers_bf16"])
    assert (config.cross_entropy_fusion_impl, config.fp8) == ("te", "e4m3")
    assert not idle_flags


def test_a_run_that_overlapped_its_experts_keeps_its_number_of_connections():
    flags = f"{MOE} {TP} --expert-tensor-parallel-size 1"
    with pytest.raises(AssertionError, match="CUDA_DEVICE_MAX_CONNECTIONS"):
        launch(flags, ranks=2, connections="32")
    args, _ = launch(f"{flags} {OVERLAP}", ranks=2, connections="32")
    assert not args.overlap_moe_expert_parallel_comm


def test_the_flex_dispatcher_stays_where_its_library_is():
    with mock.patch("megatron.core.transformer.moe.fused_a2a.HAVE_DEEP_EP", True):
        kept, _ = launch(f"{MOE} {FLEX} --moe-enable-deepep", ranks=2)
        other, _ = launch(f"{MOE} {FLEX} --moe-flex-dispatcher-backend hybridep", ranks=2)
    assert (kept.moe_token_dispatcher_type, other.moe_token_dispatcher_type) == ("flex", "alltoall")


def test_a_scripts_own_flags_stay_its_own():
    def add(parser):
        parser.add_argument("--mxfp4-backward-precision", default="fp8")
        return parser

    _, run = launch(MXFP4, extra_args_provider=add)
    assert run.model.transformer.fp4_recipe_attrs == {"backward_precision": "fp8"}


def test_saved_arguments_need_no_turbofan():
    args, _ = launch(f"{MXFP4} --mxfp4-gradient-stochastic-rounding --fp8-dot-product-attention")
    assert args.fp4_recipe == "mxfp4"
    assert b"turbofan" not in pickle.dumps(args)


# ---- Configs that a script makes

SIZES = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4}


def test_a_config_is_refused_in_one_message_whose_remedies_work():
    asked = {"fp8": "e4m3", "fp8_recipe": "mxfp8", "fp8_multi_head_attention": True, "qk_clip": True}
    asked |= {"use_kitchen": True, "fp8_recipe_attrs": {"a": 1}, "use_te_activation_func": True}
    with pytest.raises(RefusedFlags) as refusal:
        TransformerConfig(**SIZES, **asked)
    remedies = {name: eval(value) for name, value in re.findall(r"Set (\w+)=(.*)\.", str(refusal.value))}
    assert remedies.keys() == asked.keys() - {"fp8"}
    TransformerConfig(**SIZES, **asked | remedies)


def test_a_config_that_is_checked_later_loses_its_idle_settings_and_says_so():
    """As Megatron-Bridge does, which sets fields and then runs the checks, more than once."""
    config = MLATransformerConfig(**SIZES, fp8="e4m3", activation_func=F.silu, gated_linear_unit=True)
    idle = ["tp_comm_overlap", "delay_wgrad_compute", "tp_only_amax_red", "memory_efficient_layer_norm"]
    idle += ["use_fused_mla_q_uproj", "use_fused_mla_kv_rope_quant", "use_te_activation_func"]
    vars(config).update(dict.fromkeys(idle, True))
    with TestCase().assertLogs("turbofan") as logs:
        config.__post_init__()
        config.__post_init__()
    assert not any(getattr(config, name) for name in idle)
    assert sorted(re.findall(r"Turbofan: (\w+) has no effect", str(logs.output))) == sorted(idle)


# ---- The tables are whole, and are the manual's


def test_every_row_names_a_flag_or_a_field():
    from megatron.training.arguments import add_megatron_arguments

    from turbofan.megatron._launcher import _add_our_flags

    parser = add_megatron_arguments(ArgumentParser())
    _add_our_flags(parser)
    names = {field.name for field in fields(MLATransformerConfig)} | vars(parser.parse_args([])).keys()
    rows = [row for row in (*HONOURED, *IDLE, *REFUSED) if row.name not in KITCHENS]
    assert {row.name.split()[0] for row in rows} - names - parser._option_string_actions.keys() == set()
    assert {name for row in rows if row not in HONOURED for name in row.off} - names == set()


def test_no_setting_that_transformer_engines_modules_read_is_overlooked():
    """Each is in a table, is read by our code, or is read by the layers of Megatron's that ours extend."""
    modules = ["extensions.transformer_engine", "fp8_utils", "fp4_utils", "fusions.fused_layer_norm"]
    modules += ["transformer.moe.experts:TEGroupedMLP", "transformer.moe.shared_experts"]
    engines = "".join(inspect.getsource(look_up(f"megatron.core.{module}")) for module in modules)
    ours = "".join(path.read_text() for path in Path(turbofan.megatron.__file__).parent.glob("*.py"))
    for module in ("tensor_parallel.layers", "transformer.mlp", "transformer.attention"):
        ours += inspect.getsource(look_up(f"megatron.core.{module}"))
    known = set(re.findall(r'(?:config\.|")(\w+)', ours))
    known |= {name for row in (*IDLE, *REFUSED) for name in row.off}
    read = set(re.findall(r'config(?:\.|, ["\'])(\w+)', engines))
    read &= {field.name for field in fields(MLATransformerConfig)}
    assert {"moe_mlp_glu_interleave_size", "fp8_margin"} < read
    tuning_an_idle_flag = r"tp_comm_.*|delay_offload_until_cuda_graph"
    overlooked = {name for name in read - known if not re.fullmatch(tuning_an_idle_flag, name)}
    # The first scales and unscales, and the others are sizes that Megatron's constructors pass on.
    assert overlooked <= {
        "apply_query_key_layer_scaling",
        "moe_ffn_hidden_size",
        "moe_shared_expert_intermediate_size",
    }


def table_of_flags():
    def outcome(verdict, row):
        remedy = re.sub(r"^--\S+( \S+$)?|\*", r"`\g<0>`", row.remedy or "")
        return f"{verdict} | {row.note}" + (f". Pass {remedy}" if remedy else "")

    lines = ["| Flags | Outcome | |", "|---|---|---|"]
    for verdict, rows in {"Honoured": HONOURED, "No effect": IDLE, "Refused": REFUSED}.items():
        outcomes = [outcome(verdict, row) for row in rows]
        ordered = sorted(zip(outcomes, rows, strict=True), key=lambda pair: outcomes.index(pair[0]))
        for text, pairs in groupby(ordered, lambda pair: pair[0]):
            lines.append(f"| {', '.join(f'`{row.name}`' for _, row in pairs)} | {text} |")
    return "\n".join(lines)


def test_the_manuals_table_is_the_codes():
    table = table_of_flags()
    assert f"\n\n{table}\n\n" in (ROOT / "docs/megatron.md").read_text(), f"it should have\n{table}"
