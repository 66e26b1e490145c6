"""What `accelerate` does without each row of `turbofan._compat.transformers_accelerate`."""

import turbofan
from tests.hf.models import batch, build


def _leaves(row, *parts):
    model = build("gpt_oss", "eager")
    left = turbofan.accelerate(model).left
    assert all(row.targets[0] in reason for part in parts for reason in left[part].values())
    assert model(**batch("right", "cpu")).logits.isfinite().all()


def implementation(row):
    _leaves(row, "attention", "experts")


def experts_gate(row):
    _leaves(row, "experts")
