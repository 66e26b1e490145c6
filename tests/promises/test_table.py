"""The table of operators is complete, every promise is tested on it, and the docs have its exemptions."""

import inspect
import re

import torch

import turbofan
from tests import ROOT
from tests.promises import test_arguments, test_machinery, test_tensors
from tests.promises.calls import Promise
from tests.promises.table import TABLE

REFERENCE = (ROOT / "docs" / "operators.md").read_text()
NAMES = {op.name for op in TABLE}


def test_every_public_operator_has_a_row():
    assert set(turbofan.ops.__all__) == set(turbofan.__all__) - {"accelerate", "nn"}
    for module in (turbofan, turbofan.ops):
        functions = {name for name, value in vars(module).items() if inspect.isfunction(value)}
        assert {name for name in functions if not name.startswith("_")} - {"accelerate"} == NAMES
    registered = {name for name in torch._C._dispatch_get_all_op_names() if re.match("turbofan::[^_]", name)}
    assert registered == {f"turbofan::{name}" for name in NAMES - {"enable_peer_memory"}}


def test_every_operator_is_tested_for_every_promise_or_is_exempt():
    modules = [test_arguments, test_machinery, test_tensors]
    tests = [test for module in modules for test in vars(module).values() if hasattr(test, "rows")]
    tested = {(op.name, test.kept) for test in tests for op in test.rows}
    exempt = {(op.name, kept) for op in TABLE for kept in op.exempt}
    assert tested ^ exempt == {(name, kept) for name in NAMES for kept in Promise}


def rows_under(heading):
    """The cells of the first table after the heading."""
    table = re.search(rf"^#+ {heading}\n.*?^\|[-|]+\|\n(.*?)\n\n", REFERENCE, re.MULTILINE | re.DOTALL)[1]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]


def quoted(cell):
    return re.findall(r"`(\w+)`", cell)


def test_the_docs_state_each_promise_and_exemption():
    assert [row[0] for row in rows_under("Promises")] == [kept.value for kept in Promise]
    all_others = [kept.value for kept in Promise if kept != Promise.REFUSALS]
    documented = {
        (name, kept, reason)
        for names, promises, reason in rows_under("Exemptions")
        for name in quoted(names)
        for kept in (all_others if promises == "All but Refusals" else promises.split(", "))
    }
    assert documented == {(op.name, kept.value, why) for op in TABLE for kept, why in op.exempt.items()}


def test_the_docs_list_the_arguments_that_change_no_result():
    documented = {(name, why) for names, why in rows_under("Hints") for name in quoted(names)}
    assert documented == {hint for op in TABLE for hint in op.hints.items()}
