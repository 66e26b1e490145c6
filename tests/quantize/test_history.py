"""Delayed scaling's two operators, against a history in Python lists, and how steps reach them."""

import copy
import functools
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.quantize import reference as formats
from tests.support.reference import snr
from turbofan.ops._linear import chain
from turbofan.ops._linear.amax_history import LOG_BYTES, AmaxHistory

OPS = torch.ops.turbofan
E5M2 = [1, 0, 1, 1, 0, 0, 0, 0, 0, 1]  # a tensorwise layout with one copy


class ListHistory:
    """Each row has all its entries, newest first. A step of many microbatches counts its own so far."""

    def __init__(self, rows, most_recent, margin):
        self.rows, self.length = rows, len(rows[0])
        self.window, self.margin = 1 if most_recent else self.length, margin
        self.in_step = False

    def predicted(self, row):
        return max(self.rows[row][: self.window + (row < 2 and self.in_step)]) * 2.0**self.margin

    def record(self, seen):
        for row, amax in enumerate(amax if math.isfinite(amax) else 0 for amax in seen):
            if row < 2 and self.in_step:
                self.rows[row][0] = max(self.rows[row][0], amax)
            else:
                self.rows[row].insert(0, amax)
        self.in_step = True


class Layer:
    """The operators' calls, with given amaxes for the backward."""

    def __init__(self, device, rows=((1.0,), (1.0,), (1.0,)), most_recent=True, margin=0):
        self.state = torch.tensor([[0, *row] for row in rows], device=device)
        log = torch.zeros(LOG_BYTES, dtype=torch.uint8, device=device)
        self.arguments = self.state, log, most_recent, margin
        self.weight = torch.full((3, 5), 0.5, device=device)

    def forward(self, x):
        return OPS._amaxes_in_force(x, self.weight.to(x.dtype), *self.arguments)

    def checkpointed(self, x):
        with torch.autograd.graph.save_on_cpu():
            return self.forward(x)

    def recompute(self, x, retain_graph=False):
        results, leaf = [], torch.ones(1, requires_grad=True)
        leaf.register_hook(lambda _: results.append(self.forward(x)))
        leaf.sum().backward(retain_graph=retain_graph)
        return results[0]

    def backward(self, used, x_amax, weight_amax=1.0, dy=None):
        """Gives dy's scale."""
        dy = torch.ones(1, 16, device=used.device) if dy is None else dy
        amaxes = torch.tensor([x_amax, weight_amax], dtype=torch.float32, device=used.device)
        _, scale, _, _, seen = OPS._quantize(dy, E5M2, amax=OPS._gradient_amax(dy, *self.arguments))
        OPS._record_amaxes(*self.arguments, used, *amaxes, seen)
        return scale

    def end_step(self):
        self.state[2, 0] = 0


@pytest.mark.parametrize(("most_recent", "margin"), [(True, 0), (False, 2), (False, -1)])
@pytest.mark.parametrize("length", [1, 2, 85, 256, 1024])
def test_lengths_and_predictions(device, length, most_recent, margin):
    """Starts from a full history. Steps have three microbatches, and the second and third overflow."""
    rows = (5 * torch.rand(3, length)).exp2().tolist()
    layer, expected = Layer(device, rows, most_recent, margin), ListHistory(rows, most_recent, margin)
    for step in range(4):
        weight_amax = math.nan if step == 2 else (5 * torch.rand(())).exp2().item()
        for microbatch in range(3):
            x, dy = torch.randn(2, 5, 16, device=device)
            before = layer.state.clone()
            used = layer.forward(x)
            assert used[:2].tolist() == [expected.predicted(0), expected.predicted(1)]
            assert torch.equal(layer.state, before)

            x_amax = math.inf if (step, microbatch) == (1, 1) else (5 * torch.rand(())).exp2().item()
            scale = layer.backward(used, x_amax, weight_amax, dy)
            assert scale.item() == formats.fp8_scale(torch.tensor(expected.predicted(2)), formats.E5M2)
            expected.record([x_amax, weight_amax, dy.abs().max().item()])
            assert layer.state[:, 1:].tolist() == [row[:length] for row in expected.rows]
        layer.end_step()
        expected.in_step = False


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("view", ["whole", "transposed", "strided", "expanded", "one", "empty"])
def test_a_recompute_finds_the_amaxes_of_its_forward(device, dtype, view):
    x = torch.randn(70, 53, device=device).to(dtype)
    x = {
        "whole": x,
        "transposed": x.T,
        "strided": x[3::2, 1::5],
        "expanded": x[:1].expand(30, 53),
        "one": x[:1, :1],
        "empty": x[:0],
    }[view]
    layer, other = Layer(device), torch.randn(70, 53, device=device).to(dtype)
    first = layer.forward(x)
    layer.backward(layer.forward(other), 3.0, 2.0)
    layer.end_step()
    second = layer.forward(-other)
    assert [first[:2].tolist(), second[:2].tolist()] == [[1, 1], [3, 2]]
    for _ in range(2):
        assert torch.equal(layer.recompute(x.contiguous()), first)
        assert torch.equal(layer.recompute(-other), second)
        layer.backward(first, 5.0, 2.0)
    assert layer.recompute(2 * other).tolist() == [math.inf, math.inf, -1]


def test_any_number_of_forwards_may_be_in_flight(device):
    layer, xs = Layer(device), torch.randn(300, 4, 8, device=device)
    used = [layer.forward(x) for x in xs]
    layer.backward(used[-1], 7.0)
    assert all(torch.equal(layer.recompute(xs[i])[:2], used[i][:2]) for i in (0, 3, 4, 170, 299))


def test_a_forward_may_wait_for_any_number_of_others(device):
    layer, xs = Layer(device), torch.randn(300, 4, 8, device=device)
    first = layer.forward(xs[0])
    for x in xs[1:]:
        layer.backward(layer.forward(x), 2.0)
    assert torch.equal(layer.recompute(xs[0]), first)


def test_a_pipeline_may_be_deeper_than_the_log(device):
    """Each x comes twice, and the first may find the log full where the second finds room."""
    layer, in_flight = Layer(device), []
    for step, x in enumerate(torch.randn(290, 4, 8, device=device).repeat(2, 1, 1)):
        in_flight.append((x, layer.checkpointed(x)))
        if step % 4 == 3:
            x, used = in_flight.pop(0)
            assert torch.equal(layer.recompute(x)[:2], used[:2])
            layer.backward(used, 2.0 + step / 256)
    assert sum(used[0].item() < math.inf for _, used in in_flight) > 128
    for x, used in in_flight:
        assert torch.equal(layer.recompute(x)[:2], used[:2])
        layer.backward(used, 2.0)
    assert layer.forward(-x)[0] < math.inf


def test_dropped_forwards_leave_the_log_with_their_step(device):
    layer, predictions = Layer(device), []
    for x in torch.randn(300, 4, 8, device=device):
        layer.forward(x)
    for x in torch.randn(2, 4, 8, device=device):
        predictions.append(used := layer.forward(x))
        layer.backward(used, 2.0)
        layer.end_step()
    assert predictions[-1][:2].tolist() == [2, 1]


@pytest.mark.parametrize("depth", [8, 100])
def test_one_x_may_fill_a_pipeline_with_no_optimizer(device, depth):
    layer, x = Layer(device, [[0.0]] * 3), torch.rand(4, 8, device=device)
    layer.backward(layer.forward(-x), 1.0)
    in_flight = [layer.checkpointed(x) for _ in range(depth)]
    for _ in range(40):
        assert in_flight[0][:2].tolist() == [1, 1]
        assert torch.equal(layer.recompute(x), in_flight[0])
        layer.backward(in_flight.pop(0), 1.0)
        in_flight.append(layer.checkpointed(x))


def test_one_x_keeps_a_wrong_prediction_through_a_step_that_recomputes(device):
    layer, x = Layer(device, [[0.0]] * 3), torch.rand(4, 8, device=device)
    layer.forward(x)
    layer.backward(layer.recompute(x), 1.0)
    layer.end_step()
    for used in [layer.checkpointed(5 * x) for _ in range(40)]:
        assert used[0] == 1
        assert torch.equal(layer.recompute(5 * x), used)
        layer.backward(used, 5.0)
    layer.end_step()
    assert layer.forward(5 * x)[0] == 5


@pytest.mark.parametrize("row", [0, 5, -1])
def test_microbatches_that_are_nearly_all_padding_share_no_entry(device, row):
    layer, xs = Layer(device), torch.zeros(6, 4096, 8, device=device)
    xs[:, row] = torch.rand(6, 8)
    assert len({layer.forward(x)[2].item() for x in xs}) == 6


def test_an_edited_weight_shares_no_entry(device):
    layer, x = Layer(device), torch.rand(4, 8, device=device)
    assert all(layer.forward(x)[1] == 1 for _ in range(5))
    layer.weight *= 1.5
    assert layer.forward(x)[1] == math.inf


@pytest.mark.parametrize("grown", ["x", "weight"])
def test_forwards_alone_leave_a_prediction_that_their_operand_outgrew(device, grown):
    layer, x = Layer(device), torch.rand(4, 8, device=device)
    (x if grown == "x" else layer.weight).mul_(5)
    assert [layer.forward(x)[0].item() for _ in range(20)] == [1] * 17 + [math.inf] * 3


@pytest.mark.parametrize("rows", [[[0.0]] * 3, [[1.0]] * 3], ids=["first step", "later step"])
def test_one_x_may_fill_a_pipeline_for_a_whole_step(device, rows):
    layer, x = Layer(device, rows), torch.randn(4, 8, device=device)
    in_flight = [layer.checkpointed(x) for _ in range(8)]
    for _ in range(100):
        assert torch.equal(layer.recompute(x), in_flight[0])
        layer.backward(in_flight.pop(0), 3.0, 2.0)
        in_flight.append(layer.checkpointed(x))


@pytest.mark.parametrize("between", ["a retained backward", "another model's step"])
def test_a_checkpointed_forward_keeps_its_amaxes_from_a_later_one_of_the_same_x(device, between):
    layer, x = Layer(device), torch.rand(4, 8, device=device)
    first = layer.checkpointed(x)
    if between == "a retained backward":
        layer.backward(layer.recompute(x, retain_graph=True), 3.0)
    else:
        layer.backward(layer.forward(-x), 3.0)
        layer.end_step()
    layer.checkpointed(x)
    for _ in range(2):
        assert torch.equal(layer.recompute(x), first)
        layer.backward(first, 3.0)
    assert layer.checkpointed(x)[0] == 3


def test_a_step_that_nothing_ends_forgets_a_spike(device):
    layer, predictions = Layer(device, [[0.0]] * 3), []
    for x_amax in [1, 60] + [1] * 32:
        predictions.append(used := layer.forward(torch.randn(4, 8, device=device)))
        layer.backward(used, x_amax)
    assert [used[0].item() for used in predictions[2:]] == [60] * 31 + [1]


def test_a_history_that_no_backward_moves_is_set_aside(device):
    layer, xs = Layer(device), torch.randn(6, 4, 8, device=device)
    used = [layer.forward(x) for x in xs[:5]]
    assert [amaxes[:2].tolist() for amaxes in used] == [[1, 1]] * 4 + [[math.inf] * 2]
    layer.backward(used[-1], 3.0)
    assert layer.forward(xs[5])[:2].tolist() == [3, 1]


def test_a_prediction_far_too_large_is_set_aside_until_the_next_step(device):
    layer, predictions = Layer(device), []
    for x_amax, weight_amax in [(128, 1), (2, 1), (0, 1), (1.9, 1), (1, 1), (1, 2), (1, 2)]:
        used = layer.forward(torch.randn(4, 8, device=device))
        layer.backward(used, x_amax, weight_amax)
        predictions.append(used[0].item())
    assert predictions == [1, 128, 128, 128, math.inf, math.inf, 128]
    assert layer.state[0].tolist() == [math.inf, 1]


@pytest.mark.parametrize(("steps", "lag"), [("ended", 0), ("seen in the weight", 2), ("none", 8)])
def test_a_dropped_forward_of_the_same_x_holds_no_scale_for_long(device, steps, lag):
    layer, x = Layer(device, [[0.0]] * 3), torch.randn(4, 8, device=device)
    layer.backward(layer.forward(-x), 1)
    if steps == "ended":
        layer.end_step()
    for amax in range(2, 24):
        layer.forward(x)
        used = layer.forward(x)
        assert amax - 1 - lag <= used[0] <= amax - 1
        layer.backward(used, amax, amax if steps == "seen in the weight" else 1)
        if steps == "ended":
            layer.end_step()


class Linear(AmaxHistory, torch.nn.Linear):
    def forward(self, x):
        history, log = self._history_for(self.weight)
        options = {"recipe": "tensorwise", "variant": "hybrid", "most_recent": True}
        return chain.run_chain(x, [chain.Layer(self.weight, history=history, log=log, **options)])[0]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [4, 24])
@pytest.mark.parametrize("growth", [4, 1.5, 1 / 128])
def test_a_pipeline_of_one_x_that_has_changed_size_recomputes_alike(device, growth, depth, reentrant):
    """No optimiser ends a step, and no backward before has been a checkpoint's."""
    layer, x = Linear(16, 16, device=device), torch.randn(8, 16, device=device)
    layer._start_history(16, device)
    layer(x).sum().backward()
    x, runs, in_flight = (growth * x).requires_grad_(), [[] for _ in range(24)], []

    def block(x, outputs):
        outputs.append(layer(x))
        return outputs[-1].sin()

    for outputs in runs:
        in_flight.append(checkpoint(block, x, outputs, use_reentrant=reentrant))
        if len(in_flight) == depth:
            in_flight.pop(0).sum().backward()
    for y in in_flight:
        y.sum().backward()
    assert all(torch.equal(first, again) for first, again in runs)
    assert snr(layer(x), x @ layer.weight.T) > 25


class Recomputed(torch.autograd.Function):
    """A checkpoint that is neither torch's nor Megatron's, behind a decorator."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(node, block, x):
        node.block, node.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(node, dy):
        with torch.enable_grad():
            node.block(node.x).backward(dy)
        return None, node.x.grad


hooks, reentrant = (functools.partial(checkpoint, use_reentrant=flag) for flag in (False, True))
CHECKPOINTS = {
    "hooks": hooks,
    "reentrant": reentrant,
    "custom": Recomputed.apply,
    "reentrant twice": lambda block, x: reentrant(reentrant, block, x),
    "hooks in reentrant": lambda block, x: reentrant(hooks, block, x),
    "reentrant in hooks": lambda block, x: hooks(lambda x: reentrant(block, x).sin(), x),
}


def assert_a_dropped_checkpoint_holds_no_scale(device, run, ends_steps, depth=1, drops=1, wrap=None):
    """x grows once, before the first checkpoint. Its graph stays alive, and is recomputed last of all."""
    layer, x = Linear(16, 16, device=device), torch.randn(8, 16, device=device)
    layer._start_history(1, device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    layer(x).sum().backward()
    x, forward, runs = (4 * x).requires_grad_(), wrap(layer) if wrap else layer, []

    def start():
        def block(x):
            outputs.append(torch.stack([forward(x), forward(x)]))
            return outputs[-1].sin()

        runs.append(outputs := [])
        return run(block, x).sum()

    dropped, in_flight = [start()], []
    for step in range(12):
        in_flight.append(start())
        if len(in_flight) == depth:
            in_flight.pop(0).backward()
        if step + 1 < drops:
            dropped.append(start())
        if ends_steps:
            optimizer.step()
    for loss in in_flight + dropped:
        loss.backward()
    assert all(len(again) > 0 and all(torch.equal(first, y) for y in again) for first, *again in runs)
    assert snr(runs[0][0][0], x @ layer.weight.T) < 15 < 25 < snr(runs[-1][0][0], x @ layer.weight.T)


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(("depth", "drops"), [(1, 1), (4, 1), (1, 12)])
@pytest.mark.parametrize("ends_steps", [False, True])
def test_a_dropped_checkpoint_holds_no_scale(device, ends_steps, depth, drops, kind):
    assert_a_dropped_checkpoint_holds_no_scale(device, CHECKPOINTS[kind], ends_steps, depth, drops)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", ["hooks", "reentrant"])
def test_a_dropped_checkpoint_of_a_compiled_layer_holds_no_scale(device, kind):
    wrap = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    with torch.compiler.set_stance("default"):
        assert_a_dropped_checkpoint_holds_no_scale(device, CHECKPOINTS[kind], False, 3, wrap=wrap)


@pytest.mark.gpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_dropped_checkpoint_in_a_replayed_graph_holds_no_scale(is_reentrant):
    layer, x = Linear(16, 16, device="cuda"), torch.randn(8, 16, device="cuda", requires_grad=True)
    layer._start_history(1, "cuda")
    layer(x / 4).sum().backward()
    outputs, graph = [], torch.cuda.CUDAGraph()

    def block(x):
        outputs.append(layer(x))
        return outputs[-1].sin()

    with torch.cuda.graph(graph):
        ys = [checkpoint(block, x, use_reentrant=is_reentrant, preserve_rng_state=False) for _ in range(3)]
        for y in ys[1:]:
            y.sum().backward()
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, outputs[1:3], outputs[3:]))
    assert snr(outputs[1], x @ layer.weight.T) > 25


class Outgrown:
    """A layer whose x is four times its prediction, so that a later forward gives other bits."""

    def __init__(self, device):
        self.layer, x = Linear(16, 16, device=device), torch.randn(8, 16, device=device)
        self.layer._start_history(1, device)
        self.layer(x).sum().backward()
        self.x, self.runs = (4 * x).requires_grad_(), []
        self.end_step = torch.optim.SGD([torch.ones(1, requires_grad=True)]).step

    def start(self, run):
        def block(x):
            outputs.append(self.layer(x))
            return outputs[-1].sin()

        self.runs.append(outputs := [])
        return run(block, self.x)

    def learn(self):
        self.layer(-self.x).sum().backward()
        self.end_step()

    def assert_recomputes_alike(self, ys):
        for y in ys:
            y.backward(torch.ones_like(y))
        assert all(
            len(again) > 0 and all(torch.equal(first, y) for y in again) for first, *again in self.runs
        )


@pytest.mark.parametrize("kind", ["hooks", "reentrant"])
def test_a_step_between_each_forward_and_its_backward_holds_no_scale(device, kind):
    case = Outgrown(device)
    dropped = case.start(CHECKPOINTS[kind])
    for _ in range(4):
        y = case.start(CHECKPOINTS[kind])
        case.end_step()
        y.sum().backward()
    case.assert_recomputes_alike([dropped])
    assert snr(case.runs[-1][0], case.x @ case.layer.weight.T) > 25


def test_a_log_full_of_dropped_checkpoints_gives_up_the_oldest(device):
    layer, xs, used = Layer(device), torch.randn(260, 4, 8, device=device), []
    for i, x in enumerate(xs):
        used.append(layer.checkpointed(x))
        layer.backward(layer.recompute(xs[256]) if i == 257 else torch.full_like(used[0], -1), 1.0 + i)
        layer.end_step()
    assert all(torch.equal(layer.recompute(xs[i]), used[i]) for i in (257, 258, 259))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_retained_checkpoint_keeps_its_amaxes_from_a_later_forward(device, kind):
    case = Outgrown(device)
    y = case.start(CHECKPOINTS[kind])
    y.sum().backward(retain_graph=True)
    case.assert_recomputes_alike([case.start(CHECKPOINTS[kind]), y])


def on_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_backward_may_run_on_another_thread(device, kind):
    case = Outgrown(device)
    first = case.start(CHECKPOINTS[kind])
    case.learn()
    on_a_new_thread(case.assert_recomputes_alike, [case.start(CHECKPOINTS[kind]), first])
    assert not torch.equal(case.runs[0][0], case.runs[1][0])


def assert_an_unnumbered_checkpoint_holds_no_scale(device, is_reentrant, run):
    """x grows, and its first checkpoint never gets a backward."""
    layer, x = Linear(16, 16, device=device), torch.randn(8, 16, device=device, requires_grad=True)
    layer._start_history(1, device)
    outputs = []

    def block(x):
        outputs.append(layer(x))
        return outputs[-1].sin()

    def step(x, drops=False):
        loss = checkpoint(block, x, use_reentrant=is_reentrant).sum()
        return loss if drops else loss.backward()

    checkpoint(block, x, use_reentrant=is_reentrant)
    run(step, x / 4)
    dropped = run(step, 2 * x, True)
    for _ in range(4):
        run(step, 2 * x)
    assert dropped.requires_grad
    assert torch.equal(*outputs[-2:])
    assert snr(outputs[-1], 2 * x @ layer.weight.T) > 25


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_dropped_checkpoint_on_another_thread_holds_no_scale(device, is_reentrant):
    assert_an_unnumbered_checkpoint_holds_no_scale(device, is_reentrant, on_a_new_thread)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_dropped_checkpoint_holds_no_scale_under_compiled_autograd(device, is_reentrant):
    def run(step, *args):
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            return step(*args)

    assert_an_unnumbered_checkpoint_holds_no_scale(device, is_reentrant, run)


def test_another_threads_nodes_may_have_the_same_numbers(device):
    def catch_up(case, run, node):
        while case.x.view(-1).grad_fn._sequence_nr() < node._sequence_nr():
            pass
        return case.start(run)

    with ThreadPoolExecutor(1) as thread:
        for run in CHECKPOINTS.values():
            case = Outgrown(device)
            first = case.start(run)
            case.learn()
            ys = [case.start(run), first, thread.submit(catch_up, case, run, first.grad_fn).result()]
            case.assert_recomputes_alike(ys)


class Stage(torch.autograd.Function):
    """Hides a graph, and recomputes nothing."""

    @staticmethod
    def forward(node, block, x):
        with torch.enable_grad():
            node.y = block(x.detach())
        return node.y.detach()

    @staticmethod
    def backward(node, dy):
        node.y.backward(dy)
        return None, None


def test_a_checkpoint_may_lie_in_a_function_that_is_none(device):
    case, ys = Outgrown(device), []
    for _ in range(2):
        ys.append(case.start(lambda block, x: Stage.apply(functools.partial(hooks, block), x)))
        case.learn()
    case.assert_recomputes_alike(ys)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_forward_with_no_node_may_follow_a_checkpoint(device):
    case = Outgrown(device)
    compiled = torch.no_grad(torch.compile(case.layer, fullgraph=True, backend="aot_eager"))
    with torch.compiler.set_stance("default"):
        compiled(case.x / 4)
        loss, y = case.layer(-case.x).sum(), case.start(hooks)
        on_a_new_thread(loss.backward)
        case.end_step()
        compiled(case.x)
    case.assert_recomputes_alike([y])


def test_checkpoints_alone_leave_a_prediction_that_x_outgrew():
    layer, x = Linear(16, 16), torch.randn(8, 16)
    layer._start_history(1, "cpu")
    layer(x / 4).sum().backward()
    ys = [Recomputed.apply(layer, x) for _ in range(1026)]
    assert snr(ys[0], x @ layer.weight.T) < 15 < 25 < snr(ys[-1], x @ layer.weight.T)


def test_a_checkpoint_may_wait_for_any_number_of_steps(device):
    layer, xs = Layer(device), torch.randn(300, 4, 8, device=device)
    first = layer.checkpointed(xs[0])
    for x in xs[1:]:
        layer.backward(layer.forward(x), 2.0)
        layer.end_step()
    assert torch.equal(layer.recompute(xs[0]), first)


@pytest.mark.parametrize(
    "copied",
    [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["built", "deepcopy", "pickle"],
)
def test_each_optimizer_step_adds_one_entry(device, copied):
    original, x = Linear(16, 16, device=device), torch.randn(8, 16, device=device)
    original._start_history(3, device)
    layer = copied(original)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for sizes in [(1, 8, 2), (4, 1, 1), (1, 1, 2)]:
        for size in sizes:
            layer(size * x).sum().backward()
        optimizer.step()
    assert (layer.amax_history[0, 1:] / x.abs().max()).tolist() == [2, 4, 8]
    assert original.amax_history.any() == original.amax_log.any() == (layer is original)


@pytest.mark.parametrize(
    ("state", "margin", "error", "message"),
    [
        (torch.zeros(3, 2).double(), 0, TypeError, "history is torch.float64; it must be torch.float32"),
        (torch.zeros(2, 2), 0, ValueError, r"history has shape \[2, 2\]"),
        (torch.zeros(3, 4)[:, :2], 0, ValueError, r"strides \[4, 1\]; it must be a contiguous"),
        (torch.zeros(3, 2, device="meta"), 0, ValueError, "history is on meta"),
        (torch.zeros(3, 1), 0, ValueError, "the history's length is 0"),
        (torch.zeros(3, 2), 128, ValueError, "margin is 128; it must be from -126 to 127"),
    ],
)
def test_bad_histories_are_refused(state, margin, error, message):
    with pytest.raises(error, match=message):
        OPS._amaxes_in_force(*torch.ones(2, 4, 4), state, None, True, margin)


@pytest.mark.parametrize(
    ("log", "error", "message"),
    [
        (torch.zeros(LOG_BYTES), TypeError, "log is torch.float32; it must be torch.uint8"),
        (torch.zeros(8).byte(), ValueError, rf"log has shape \[8\]; it must have \[{LOG_BYTES}\]"),
        (torch.zeros(1).byte().expand(LOG_BYTES), ValueError, r"log has strides \[0\]"),
        (torch.zeros(LOG_BYTES + 1).byte()[1:], ValueError, "it must be aligned to 8 bytes"),
        (torch.zeros(LOG_BYTES, device="meta").byte(), ValueError, "log is on meta"),
    ],
)
def test_bad_logs_are_refused(log, error, message):
    with pytest.raises(error, match=message):
        OPS._amaxes_in_force(*torch.ones(2, 4, 4), torch.zeros(3, 2), log, True, 0)
