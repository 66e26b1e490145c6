"""The launcher's steps wait less for the GPU, and check, log and stop as they do with Megatron's waits."""

import math
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")
pytest.importorskip("megatron.training", reason="this megatron-core has no launcher")

import torch
from megatron.core import rerun_state_machine as reruns
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import ChainedOptimizer
from megatron.training import training

from tests.megatron.launcher import LIKE_UPSTREAM, TINY, Launch, launch
from tests.megatron.models import installed, megatron_running, needs_install
from turbofan.megatron import _waits

pytestmark = needs_install

SMALL = f"{TINY} --num-layers 1 --seq-length 16 --global-batch-size 2"
MOE = "--num-experts 4 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01"
BAD_STEP = 3


@contextmanager
def after(owner, name, act):
    stock = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = stock(*args, **kwargs)
        act(result, *args)
        return result

    with mock.patch.object(owner, name, wrapper):
        yield


@contextmanager
def spoiling(part, value, runs, has_waits):
    """A probe: the last rank meets `value` in BAD_STEP's first runs. Gives the weights after each step."""
    weights, step, left = [], training.train_step, [runs]

    def is_due():
        return len(weights) == BAD_STEP - 1 and left[0] > 0 and training.is_last_rank()

    def spoil_gradient(_, ddp):
        if is_due():
            next(ddp.parameters()).main_grad[0, 0] = value
            left[0] -= 1

    def spoil_loss(losses, *_):
        if is_due():
            losses.data[0, 0] = value

    def noting_weights(forward_step, batches, model, *args, **kwargs):
        try:
            return step(forward_step, batches, model, *args, **kwargs)
        finally:
            weights.append(torch.cat([w.detach().flatten() for w in model[0].parameters()]).cpu())

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(training, "train_step", noting_weights))
        if part == "loss":
            stack.enter_context(after(GPTModel, "forward", spoil_loss))
        else:
            stack.enter_context(after(DistributedDataParallel, "zero_grad_buffer", spoil_gradient))
        if has_waits:
            stack.enter_context(mock.patch.multiple(_waits, install=mock.Mock(), know_loss_scale=mock.Mock()))
        yield weights


def what_is_said(log):
    """Each step's line, and all from the rerun state machine, without the times."""
    lines = re.findall(r"iteration +\d+/.*|rerun_state_machine:.*|RuntimeError: .*", log)
    return [re.sub(r"\(ms\): [\d.]+", "", line) for line in lines]


STOPS = {
    "NaN": ("gradient", math.nan, 2, "", 1, "is reproducible"),
    "NaN once": ("gradient", math.nan, 1, "", 1, "Possible transient error"),
    "infinity on one rank": ("gradient", math.inf, 2, "--overlap-grad-reduce", 2, "found Inf in local grad"),
    "loss": ("loss", math.nan, 2, "", 1, "the loss is NaN"),
    "no reruns": ("gradient", math.nan, 1, "--rerun-mode disabled", 1, "RuntimeError: Rank 0"),
}


def with_and_without_waits(flags, *spoilt, **options):
    runs = [Launch(flags, probe=partial(spoiling, *spoilt, waits), **options) for waits in (True, False)]
    stock, ours = launch(*runs, check=False, together=True)
    assert ours.codes == stock.codes, ours.log[-3000:]
    assert list(map(what_is_said, ours.logs)) == list(map(what_is_said, stock.logs))
    return ours


@pytest.mark.programs
@pytest.mark.parametrize("case", STOPS)
def test_a_bad_value_stops_the_run_before_the_update(device, case):
    *spoilt, flags, ranks, message = STOPS[case]
    script = {"script": LIKE_UPSTREAM} if case == "loss" else {}
    result = with_and_without_waits(f"{SMALL} {flags}", *spoilt, ranks=ranks, device=device, **script)
    assert all(result.codes)
    assert any(message in line for line in what_is_said(result.log))
    for first, second, last in result.probes:
        assert not torch.equal(second, first)
        assert torch.equal(last, second)


@pytest.mark.programs
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sound_run_logs_the_same(device, ranks):
    flags = f"{SMALL} {MOE} --log-interval 2 --check-for-large-grads"
    result = with_and_without_waits(flags, "gradient", 0.0, 0, ranks=ranks, device=device)
    assert not result.failed
    assert list(result.logged("grad norm")) == list(result.logged("load_balancing_loss")) == [1, 2, 4]


@contextmanager
def refusing_waits():
    """A probe: from the third step on, to wait for all that is queued raises, except for a line of log."""
    steps = []

    def arm(*_):
        steps.append(None)
        torch.cuda.set_sync_debug_mode("error" if 2 < len(steps) < 6 else "default")

    def disarm(*_):  # the GPU is idle by then, after the one wait
        torch.cuda.set_sync_debug_mode("default")

    with after(ChainedOptimizer, "step", arm), after(DistributedDataParallel, "finish_grad_sync", disarm):
        yield steps


@pytest.mark.gpu
@pytest.mark.programs
def test_nothing_waits_from_one_update_to_the_next_checks():
    flags = f"{SMALL} {MOE} --train-iters 6 --log-interval 6 --no-create-attention-mask-in-dataloader"
    (result,) = launch(Launch(flags, device="cuda", probe=refusing_waits))
    assert len(result.probes[0]) == 6


@contextmanager
def in_second_step(device, mode=reruns.RerunMode.VALIDATE_RESULTS):
    """Megatron checks nothing in the first."""
    with megatron_running(device), installed(), mock.patch.multiple(reruns.RerunStateMachine, **NO_STATE):
        machine = reruns.RerunStateMachine(mode=mode)
        machine.should_checkpoint_and_exit()
        assert machine.should_run_forward_backward(None)
        yield machine


NO_STATE = {"_save_state": mock.Mock(), "_restore_state": mock.Mock()}  # they ask for a GPU's generator


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_a_check_is_made_at_the_end_of_what_it_was_given(device, value):
    with in_second_step(device) as machine:
        result = torch.tensor(value, device=device)
        machine.validate_result(result, torch.isnan, "first")
        assert not machine.rerun_requested
        result.fill_(1.0 if math.isnan(value) else math.nan)
        assert machine.should_run_forward_backward(None) == math.isnan(value)


def test_other_checks_are_made_at_once_and_in_their_turn(device):
    with in_second_step(device) as machine:
        nan = torch.tensor(math.nan, device=device)
        machine.validate_result(result=nan, rejection_func=torch.isinf, message="first")
        machine.validate_result(result=nan, rejection_func=torch.isnan, message="second")
        machine.validate_result(nan, lambda _: True, "third")
        assert machine.rerun_requested
        assert machine.failed_validation_call.caller.message == "second"


def test_statistics_of_determinism_get_the_result_itself(device):
    with in_second_step(device, reruns.RerunMode.REPORT_DETERMINISM_STATS) as machine:
        result = torch.ones((), device=device)
        machine.validate_result(result, torch.isnan, "first")
        (saved,) = machine.saved_results.values()
        assert saved is result


def test_what_the_host_knows_gives_way_to_an_edit(device):
    with megatron_running(device), installed():
        logged = training.reduce_max_stat_across_model_parallel_group
        norm = torch.tensor(2.0, device=device)
        assert logged(norm) == 2
        _waits.send_ahead(norm)
        norm.data.zero_()  # which no version shows, so that the copy can be told from it
        assert logged(norm) == 2
        _waits.send_ahead(norm)
        assert logged(norm.add_(3)) == 3

    optimizer = mock.Mock(_scale_one=torch.ones(1, device=device))
    _waits.know_loss_scale(optimizer)
    scale = optimizer._scale_one
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError):
        assert scale.item() == 1
    assert type(scale * norm) is torch.Tensor
    assert scale.mul_(4).item() == 4


def test_one_rank_gets_megatrons_flags_and_statistics_without_a_reduction(device):
    norm = torch.tensor(0.1, device=device)
    statistics = [None, 0, 2**24 + 1, 3e-4, math.inf, math.nan, norm, norm.double(), norm.reshape(1)]

    def results():
        return [
            repr(function(value, **options))
            for function, values in [
                (training.logical_and_across_model_parallel_group, [True, False, None, 1]),
                (training.reduce_max_stat_across_model_parallel_group, statistics),
            ]
            for value in values
            for options in ({}, {"group": None}, {"group": torch.distributed.group.WORLD})
        ]

    with megatron_running(device):
        expected = results()
        with installed(), mock.patch.object(torch.distributed, "all_reduce", side_effect=AssertionError):
            assert results() == expected
