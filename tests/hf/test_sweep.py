"""Every causal language model of transformers, accelerated, has eager's loss and gradients."""

import pytest

from tests.hf import sweep

KERNELS = {"norm": "_norm_fwd", "attention": "_attn_fwd", "experts": "_grouped_fwd"}


@pytest.mark.programs
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", sweep.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_loss_and_gradients(model_type):
    if model_type in sweep.SKIPPED:
        pytest.skip(sweep.SKIPPED[model_type])
    try:
        report, kernels = sweep.check(model_type)
    except sweep.Unbuildable as error:
        if sweep.transformers.__version__.startswith(sweep.SIZED_FOR):
            raise
        pytest.skip(f"it needs an entry in sweep.CHANGES: {error}")
    assert [part for part, name in KERNELS.items() if part in report.replaced and name not in kernels] == []
