"""Every public operator, with a typical call: the ROWS of each family's promises.py."""

import importlib

from tests import ROOT

FAMILIES = sorted(path.parent.name for path in ROOT.glob("tests/*/promises.py"))
TABLE = [row for family in FAMILIES for row in importlib.import_module(f"tests.{family}.promises").ROWS]
