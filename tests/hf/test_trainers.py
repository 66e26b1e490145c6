"""Trainer and TRL's trainers take an accelerated model through the steps that they take the untouched one."""

import os
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

import huggingface_hub
import peft
import tokenizers
import transformers
from accelerate.state import AcceleratorState

import turbofan
from tests.hf.losses import Work, cpu_bytes, labelled, pair, untouched
from tests.hf.models import VOCABULARY, assert_same

LOGGED = ("loss", "eval_loss", "grad_norm", "entropy", "aux_loss", "rewards/margins", "logps/chosen")


@pytest.fixture
def settings(tmp_path, device, monkeypatch):
    """Under SGD, the weights move by the gradients."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # or TRL reports its use
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with mock.patch.dict(os.environ):
        yield {
            "output_dir": tmp_path,
            "use_cpu": device == "cpu",
            "bf16": False,
            "optim": "sgd",
            "learning_rate": 0.1,
            "max_steps": 2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
    AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = {str(number): number for number in range(VOCABULARY)}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="2"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="0", eos_token="1")


def documents(count=8):
    """Their lengths differ, and so do the microbatches' counts of tokens."""
    return [ids[: 5 + 2 * row].tolist() for row, ids in enumerate(labelled(rows=count)["input_ids"])]


def trainer_for(model, settings, rows=None, **options):
    rows = [{"input_ids": ids, "labels": ids} for ids in rows or documents()]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    return transformers.Trainer(
        model, transformers.TrainingArguments(**settings), collate, rows, rows, **options
    )


def trained(trainer):
    """What was logged, and how far each weight has moved."""
    before = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    logs = [{name: log[name] for name in LOGGED if name in log} for log in trainer.state.log_history]
    moves = {name: trainer.model.get_parameter(name).detach() - p for name, p in before.items()}
    assert any(move.any() for move in moves.values())
    return logs, moves


def assert_trained_alike(ours, stock):
    torch.testing.assert_close(ours[0], stock[0], rtol=1e-3, atol=1e-4)
    assert_same(ours[1], stock[1])


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("qwen3", {}, (5, 0)),
        ("mixtral", {"gradient_checkpointing": True}, (5, 0)),
        ("llama", {"label_smoothing_factor": 0.1}, (0, 5)),  # Trainer then keeps the labels
    ],
)
def test_trainer(name, options, counts, settings):
    ours, stock = pair(name)
    with Work() as work:
        actual = trained(trainer_for(ours, settings | options))
    assert work.counts == counts
    assert_trained_alike(actual, trained(trainer_for(stock, settings | options)))


def test_predictions(settings):
    actual, expected = (
        trainer_for(model, settings).predict(
            [{"input_ids": ids[:5], "labels": ids[:5]} for ids in documents()]
        )
        for model in pair("gemma2")
    )
    torch.testing.assert_close(actual.predictions, expected.predictions, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_bf16_computes_no_logits(name, settings):
    (ours, stock), mixed = pair(name), settings | {"bf16": True}
    with Work() as work:
        actual = trained(trainer_for(ours, mixed))
    assert work.counts == (5, 0)
    unfused, exact = trained(trainer_for(stock, mixed)), trained(trainer_for(untouched(name), settings))
    torch.testing.assert_close(actual[0], exact[0], rtol=5e-2, atol=0)
    actual, unfused, exact = (
        torch.cat([t.flatten() for t in r[1].values()]) for r in (actual, unfused, exact)
    )
    assert (actual - exact).norm() < 1.5 * (unfused - exact).norm()


def test_bf16_takes_less_memory_than_the_logits_in_fp32(settings, device):
    """At this size the operator keeps its own in bf16."""
    ours, _ = pair("qwen3", vocab_size=8192)
    rows = labelled(rows=2, tokens=512)["input_ids"].tolist()
    trainer = trainer_for(ours, settings | {"bf16": True, "max_steps": 1}, rows)
    if device == "cpu":
        peak = cpu_bytes(trainer.train)[0]
    else:
        trainer.train()  # cuBLAS takes its workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.train()
        peak = torch.cuda.max_memory_allocated() - before
    assert peak < 4 * 1024 * 8192


def lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False, **options
    )


def text(ids):
    return "".join(f"{number} " for number in ids)


@pytest.mark.parametrize(
    ("name", "options", "adapter"),
    [
        ("mixtral", {}, None),
        ("qwen3", {"packing": True, "max_length": 32}, None),
        ("gemma2", {"padding_free": True, "max_length": None}, lora),
    ],
)
def test_sft(name, options, adapter, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": documents()})

    def run(model):
        torch.manual_seed(1)
        arguments = trl.SFTConfig(**settings, **options)
        given = {"processing_class": tokenizer(), "peft_config": adapter and adapter()}
        return trained(trl.SFTTrainer(model, arguments, train_dataset=rows, eval_dataset=rows, **given))

    assert_trained_alike(*map(run, pair(name)))


@pytest.mark.parametrize("adapter", [None, lora])
def test_dpo(adapter, settings):
    """Without an adapter, TRL loads the reference anew, with the accelerated model's attention."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(
        [{"prompt": text(d[:3]), "chosen": text(d[3:]), "rejected": text(d[:4:-1])} for d in documents()]
    )
    untouched("qwen3").save_pretrained(folder := settings["output_dir"] / "start")
    ours, stock = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    assert turbofan.accelerate(ours).left == {}

    def run(model):
        torch.manual_seed(1)
        given = {"processing_class": tokenizer(), "peft_config": adapter and adapter()}
        return trained(trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=rows, **given))

    assert_trained_alike(run(ours), run(stock))
