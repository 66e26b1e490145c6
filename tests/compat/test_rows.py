"""Each row finds its targets in the installed releases, and nothing goes silently wrong without them."""

import contextlib
import json
import os
import string
import subprocess
import sys

import pytest

pytest.importorskip("transformers")
pytest.importorskip("turbofan.megatron")

from tests import ROOT
from tests.compat.removal import checks_for
from tests.compat.tables import TABLES
from turbofan import __main__
from turbofan._compat import Patch, Row, Table, binding, megatron, torch, transformers

ROWS = {
    name: (module.__name__, row)
    for module in TABLES
    if module is not binding
    for name, row in vars(module).items()
    if isinstance(row, Row)
}
IN_FORCE = [name for name, (_, row) in ROWS.items() if row.applies]


@pytest.mark.parametrize(
    "table", [binding.TORCH, megatron.MEGATRON, transformers.TRANSFORMERS], ids=lambda t: t.project
)
def test_each_row_finds_its_targets(table):
    assert [str(row) for row in table.rows if row.missing] == []


def test_what_a_row_promises_in_its_absence_is_checked():
    skipped = Row(Table("any", "1.0"), symptom="").if_gone
    for name, (table, row) in ROWS.items():
        assert row.if_gone == skipped or hasattr(checks_for(table), name.lower()), name


@pytest.fixture(scope="module")
def server():
    modules = {
        target.partition(":")[0] for name in IN_FORCE for target in ROWS[name][1].targets if ":" in target
    }
    modules |= {"pytest", *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama"))}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.compat.removal", *sorted(modules)],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},  # neither survives a fork
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.mark.programs
@pytest.mark.parametrize("name", IN_FORCE)
def test_a_row_whose_target_is_gone(server, name):
    table, row = ROWS[name]
    # A plain row only marks a difference between releases, in a class that is public.
    request = [table, name, [row.targets[0], row.symptom], type(row) is not Row]
    print(json.dumps(request), file=server.stdin, flush=True)
    if failure := json.loads(server.stdout.readline()):
        pytest.fail(failure, pytrace=False)


def test_a_patch_holds_in_its_releases_and_can_be_undone():
    for version, expected in {
        "0.15.3": "01234567",
        "0.16.0rc0": "76543210",
        "0.19.0+8f3": "01234567",
    }.items():
        row = Patch(Table("any", version), "string:octdigits", since=(0, 16), before=(0, 19), symptom="")
        with contextlib.ExitStack() as undo:
            row.wrap(lambda digits: digits[::-1], undo)
            assert string.octdigits == expected
        assert string.octdigits == "01234567"


def test_the_command_lists_missing_rows(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["turbofan"])
    monkeypatch.setattr(torch.TORCH, "rows", [])
    Row(torch.TORCH, "torch:sin", "torch:_gone", symptom="It rains.")
    __main__.main()
    assert (
        "lacks torch:_gone, a row of turbofan._compat. What it prevents: It rains." in capsys.readouterr().out
    )
