"""The fused loss and the lazy logits under torch.compile."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

pytest.importorskip("transformers")

from accelerate.utils import convert_outputs_to_fp32

from tests.hf.losses import cpu_bytes, gradients, labelled, pair, untouched, with_lora, with_the_loss_alone
from tests.hf.models import VOCABULARY, assert_same
from tests.hf.test_loss import OWN_LOSSES, Reversed, flat

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Graphs(list):
    """A back end that keeps the forward and backward graphs."""

    def keep(self, graph, inputs):
        self.append(graph)
        return torch._functorch._aot_autograd.utils.make_boxed_func(graph.forward)

    def compile(self, function, **options):
        return torch.compile(function, backend=aot_autograd(fw_compiler=self.keep), **options)

    @property
    def counts(self):
        """As `Work`'s."""
        nodes = [node for graph in self for node in graph.graph.nodes]
        products = [node for node in nodes if str(node.target) in ("aten.mm.default", "aten.addmm.default")]
        return (
            sum("_linear_loss_fwd" in str(node.target) for node in nodes),
            sum(node.meta["val"].shape[-1] == VOCABULARY for node in products),
        )


def inputs(*args, **kwargs):
    return labelled(*args, **kwargs) | {"use_cache": False}


def with_logits(model, call, given):
    outputs = call(**given)
    return gradients(model, outputs.loss + outputs.logits.square().mean()) | {
        "logits": outputs.logits.detach()
    }


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "phi"])
def test_one_graph_without_logits(name, device):
    (ours, stock), graphs, given = pair(name, device), Graphs(), inputs(device)
    compiled = graphs.compile(ours, fullgraph=True)
    assert_same(gradients(ours, compiled(**given).loss), gradients(stock, stock(**given).loss))
    assert_same(with_logits(ours, compiled, given), with_logits(stock, stock, given))
    assert (len(graphs), graphs.counts) == (2, (1, 0))

    outputs = compiled(**given)
    ours.lm_head.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="head has been changed"):
        outputs.logits.sum()


def test_inductor_under_autocast_allocates_no_more_than_eager_code(device):
    stock, given = untouched("qwen3", device, vocab_size=4096), inputs(device, tokens=256)
    ours = with_the_loss_alone(stock)
    ours.model.layers = stock.model.layers = torch.nn.ModuleList()  # they would only take time to compile
    for model in (ours, stock):
        model.forward = convert_outputs_to_fp32(torch.autocast(device, torch.bfloat16)(model.forward))
    compiled = torch.compile(ours, fullgraph=True)
    actual, expected = with_logits(ours, compiled, given), with_logits(stock, stock, given)
    assert actual["logits"].dtype == torch.float32
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() < 2e-2 * wanted.norm(), name
    if device == "cpu":
        peak, eager_peak = (cpu_bytes(lambda m=m: m(**given).loss.backward())[0] for m in (compiled, ours))
        assert peak < 1.2 * eager_peak


def test_any_length_and_count_of_items():
    (ours, stock), graphs = pair("gemma2"), Graphs()
    compiled = graphs.compile(ours, fullgraph=True, dynamic=True)
    for tokens in (11, 19):
        given = inputs(tokens=tokens) | {"num_items_in_batch": torch.tensor(tokens)}
        assert_same(with_logits(ours, compiled, given), with_logits(stock, stock, given))
    assert (len(graphs), graphs.counts) == (2, (1, 0))


def bare(name="phi"):
    stock = untouched(name, num_hidden_layers=0)
    return with_the_loss_alone(stock), stock


@pytest.mark.parametrize(
    "name", ["shifted", "fewer classes", "z-loss", "edited after a copy", "edited after a view"]
)
def test_a_models_own_loss(name):
    (ours, stock), graphs, (counts, loss) = bare(), Graphs(), OWN_LOSSES[name]
    ours.loss_function = stock.loss_function = lambda logits, labels, **_: loss(logits, labels)
    compiled = graphs.compile(ours, fullgraph=True)
    assert_same(with_logits(ours, compiled, inputs()), with_logits(stock, stock, inputs()))
    assert graphs.counts[0] == counts[0]


def test_logits_that_the_graph_itself_reads():
    ours, stock = bare("gemma2")

    def loss(model):
        outputs = model(**inputs_)
        return outputs.loss + outputs.logits.square().mean()

    inputs_ = inputs()
    compiled = Graphs().compile(loss, fullgraph=True)
    assert_same(gradients(ours, compiled(ours)), gradients(stock, loss(stock)))


@pytest.mark.parametrize("is_compiled", [True, False])
def test_logits_that_enter_another_graph(is_compiled):
    ours, stock = bare("gemma2")
    logits = (Graphs().compile(ours) if is_compiled else ours)(**inputs()).logits
    loss = Graphs().compile(lambda z: z.square().mean())(logits)
    assert_same(gradients(ours, loss), gradients(stock, stock(**inputs()).logits.square().mean()))


@pytest.mark.parametrize("place", ["backbone", "head"])
def test_a_graph_break(place):
    ours, stock = bare("gemma2")
    module = ours.model.norm if place == "backbone" else ours.lm_head
    module.register_forward_hook(torch.compiler.disable(lambda *_: None))
    graphs = Graphs()
    compiled = graphs.compile(ours)
    assert_same(with_logits(ours, compiled, inputs()), with_logits(stock, stock, inputs()))
    assert graphs.counts == (1, 0)


def test_lora():
    (ours, stock), graphs = map(with_lora, pair()), Graphs()
    compiled = graphs.compile(ours, fullgraph=True)
    assert_same(gradients(ours, compiled(**inputs()).loss), gradients(stock, stock(**inputs()).loss))
    assert graphs.counts == (1, 0)


def test_evaluation_and_a_call_without_labels():
    ours, stock = bare("gemma2")
    compiled = Graphs().compile(ours, fullgraph=True)
    with torch.no_grad():
        actual, expected = compiled(**inputs()), stock(**inputs())
        assert type(compiled(**inputs() | {"labels": None}).logits) is torch.Tensor
    torch.testing.assert_close(actual.to_tuple(), expected.to_tuple())
    assert not actual.logits.requires_grad


@pytest.mark.parametrize("place", ["in the graph", "after it"])
def test_an_autograd_function_needs_a_clone(place):
    ours, stock = bare()
    given, compiled = inputs(), Graphs().compile(ours, fullgraph=True)

    def loss(model, prepare):
        outputs = model(**given)
        return outputs.loss + flat(Reversed.apply(prepare(outputs.logits)), given["labels"])

    run, model = (
        (Graphs().compile(loss, fullgraph=True), ours) if place == "in the graph" else (loss, compiled)
    )
    with pytest.raises(RuntimeError, match="straight into an autograd function"):
        run(model, lambda z: z).backward()
    assert_same(gradients(ours, run(model, torch.clone)), gradients(stock, loss(stock, torch.clone)))
