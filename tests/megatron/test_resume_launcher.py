"""A run of Transformer Engine's under Megatron's launcher continues under ours, with the same flags.

With that package installed, `python -m tests.megatron.test_resume_launcher` writes ARCHIVE. Its kernels need
a GPU, so there a stand-in for the training step fills the optimizer's state and the amax histories.
"""

import io
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")
pytest.importorskip("megatron.training", reason="this megatron-core has no launcher")

import torch.distributed.checkpoint as dcp
from megatron.core import tensor_parallel
from megatron.training import training

from tests import ROOT
from tests.megatron.launcher import TINY, Launch, launch
from tests.megatron.models import needs_install

pytestmark = [pytest.mark.programs, needs_install]

ARCHIVE = ROOT / "tests" / "data" / "transformer-engine-launcher.tar.xz"
STEPS, BATCH = 3, 4
FLAGS = f"""{TINY} --hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 2 --train-iters 6
    --lr-warmup-iters 5 --save-interval {STEPS} --untie-embeddings-and-output-weights
    --multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 16
    --v-head-dim 32 --qk-layernorm --no-rope-fusion --mtp-num-layers 1 --num-experts 4 --moe-layer-freq [0,1]
    --moe-ffn-hidden-size 16 --moe-shared-expert-intermediate-size 16 --moe-grouped-gemm
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --fp8-format hybrid --fp8-amax-history-len 4 --fp8-amax-compute-algo max
    --dist-ckpt-strictness raise_all"""


@contextmanager
def engine_steps():
    """A probe for a run of that library's."""
    from megatron.core.fp8_utils import get_fp8_context

    from tests.megatron import engine

    def step(forward, data, model, optimizer, scheduler, config, *args, **kwargs):
        with get_fp8_context(config):
            for name, layer in model[0].named_modules():
                if hasattr(layer, "init_fp8_metadata") and not name.endswith("core_attention"):
                    layer.init_fp8_metadata(getattr(layer, "num_gemms", 1))
                    layer.fp8_meta["scaling_fwd"].amax_history.fill_(3)
        engine.mark_state(optimizer)
        scheduler.step(increment=BATCH)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            pass
        return {}, 0, False, False, 0, 1.0, None, None, BATCH, BATCH

    with engine.engine_on_cpu(), mock.patch.object(training, "train_step", step):
        yield


@contextmanager
def as_loaded(trains=True):
    """A probe: what the run has before its first step."""
    from tests.megatron import engine

    found, train = {}, training.train

    def spy(forward_step, model, optimizer, scheduler, *args, **kwargs):
        engine.assert_has_marked_state(model[0], optimizer)
        parts = [*model[0].modules(), *(each.optimizer for each in optimizer.chained_optimizers)]
        found["engines"] = {type(part).__name__ for part in parts if engine.is_engines(part)}
        found["samples"] = scheduler.num_steps
        states = tensor_parallel.get_cuda_rng_tracker().get_states()
        found["generator"] = states["model-parallel-rng"].tolist()
        if not trains:
            raise SystemExit
        return train(forward_step, model, optimizer, scheduler, *args, **kwargs)

    with mock.patch.object(training, "train", spy):
        yield found


@contextmanager
def as_loaded_by_engine():
    from tests.megatron import engine

    with engine.engine_on_cpu(), as_loaded(trains=False) as found:
        yield found


@contextmanager
def marking_before_saving():
    from tests.megatron import engine

    save = training.save_checkpoint

    def mark_and_save(iteration, model, optimizer, *args, **kwargs):
        optimizer.reload_model_params()  # which rounds the main weights
        engine.mark_state(optimizer)
        return save(iteration, model, optimizer, *args, **kwargs)

    with mock.patch.object(training, "save_checkpoint", mark_and_save):
        yield


def engines_run(folder, flags=FLAGS):
    return Launch(f"{flags} --save {folder} --exit-interval {STEPS}", door=False, probe=engine_steps)


def stored_in(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in entries.items()}


def test_its_delayed_run_with_experts_continues_and_keeps_its_keys(device, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    (run,) = launch(Launch(f"{FLAGS} --load {tmp_path} --save {tmp_path}", device=device, probe=as_loaded))
    assert "load_return" not in run.log  # which the launcher prints where a strict load has failed
    assert run.logged("learning rate")[4] == pytest.approx(3e-3 * 4 / 5)
    assert list(run.losses) == [4, 5, 6]
    assert run.losses[6] < run.losses[4] < 6

    first, last = tmp_path / "iter_0000003", tmp_path / "iter_0000006"
    assert stored_in(last) == stored_in(first)
    stored = {"rng_state/shard_0.0.0_1.1.1": io.BytesIO()}
    dcp.load(stored, checkpoint_id=first, no_dist=True)
    (((state,),),) = stored.values()
    generator = state["rng_tracker_states"]["model-parallel-rng"].tolist()
    assert run.probes == [{"engines": set(), "samples": STEPS * BATCH, "generator": generator}]


@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
@pytest.mark.parametrize("format", ["torch_dist", "torch"])
def test_a_run_goes_there_and_back(tmp_path, format):
    flags = f"{FLAGS} --ckpt-format {format}"
    _, ours, back = launch(
        engines_run(tmp_path, flags),
        Launch(f"{flags} --load {tmp_path} --save {tmp_path}", probe=there),
        Launch(f"{flags} --load {tmp_path}", door=False, probe=as_loaded_by_engine),
    )
    assert list(ours.losses) == [4, 5, 6]
    assert "load_return" not in ours.log + back.log
    assert ours.probes[0]["engines"] == set()
    assert {"FusedAdam", "TEColumnParallelGroupedLinear"} < back.probes[0]["engines"]
    assert back.probes[0]["samples"] == 6 * BATCH


@contextmanager
def there():
    with as_loaded() as found, marking_before_saving():
        yield found


if __name__ == "__main__":
    from tests.megatron import test_resume_launcher as importable

    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        launch(importable.engines_run(Path(scratch)))
        archive.add(scratch, ".")
