"""The norms that quantise or add to main_grad, on the emulator."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated


def test_norms_that_quantise():
    run = emulate("--cases=6", "--maxfail=5", "tests/norm/test_produce.py")
    assert_passed_and_launched(run, "norm_produce finish_delayed")


def test_norms_that_add_to_main_grad():
    pytest.importorskip("megatron.core")
    chosen = "adds_to_what_is_there or train_one"
    run = emulate("--amd", "--cases=3", "-k", chosen, "tests/megatron/test_embedding_and_gains.py")
    assert_passed_and_launched(run, "norm_bwd_resident norm_bwd_streaming rope_packets sum_partials")
