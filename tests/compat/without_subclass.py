"""What `accelerate` does without each row of `turbofan._compat.torch_subclass`."""

import turbofan
from tests.hf.losses import labelled, untouched


def wrapper(row):
    model = untouched()
    assert row.targets[0] in turbofan.accelerate(model).left["loss"][""]
    assert model(**labelled()).loss.isfinite()


as_plain_tensors = compilation = fsdp_mark = wrapper
