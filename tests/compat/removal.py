"""A fork server that imports turbofan with one row's target gone, and then runs that row's check.

It has imported torch, Megatron and transformers, but not turbofan. They cannot run without most of these
names, so the target is deleted only while turbofan is imported. From then on it is as if renamed: the row
asks for a name that does not exist.
"""

import contextlib
import importlib
import json
import os
import sys
import traceback
import warnings
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from unittest import mock

import torch


def misspelling(identity):
    """Changes the row as it is made, which is as soon as the class of rows exists."""
    run_module = SourceFileLoader.exec_module

    def exec_module(loader, module):
        run_module(loader, module)
        if module.__name__ == "turbofan._compat":
            make = module.Row.__init__

            def make_row(row, table, *targets, **options):
                if [targets[0], options["symptom"]] == identity:
                    targets = (targets[0].replace(":", "_gone:") + "_gone", *targets[1:])
                make(row, table, *targets, **options)

            module.Row.__init__ = make_row

    return mock.patch.object(SourceFileLoader, "exec_module", exec_module)


@contextlib.contextmanager
def deleted(target):
    """Where that can be done: not from an instance or from a class in C."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    holder = sys.modules.get(module)
    for parent in parents:
        holder = getattr(holder, parent, None)
    with contextlib.ExitStack() as undo:
        if isinstance(holder, ModuleType | type) and name in vars(holder):
            with contextlib.suppress(TypeError):
                value = vars(holder)[name]
                delattr(holder, name)
                undo.callback(setattr, holder, name, value)
        yield


def checks_for(table):
    """Those of the rows in `megatron_loss` are in `without_loss`, if any of them needs its own."""
    _, mark, feature = table.rpartition(".")[2].partition("_")
    name = f"tests.compat.without{mark}{feature}"
    return importlib.import_module(name if find_spec(name) else "tests.compat.without")


def check_without(table, name, identity, is_deleted):
    with misspelling(identity), deleted(identity[0] if is_deleted else ""):
        for module in ("turbofan", "turbofan.megatron", "turbofan.hf"):
            importlib.import_module(module)
    row = getattr(importlib.import_module(table), name)
    assert row.targets[0] in row.missing or not row.applies  # a row's condition may ask for its target
    getattr(checks_for(table), name.lower(), checks_for("").any_row)(row)


def serve(modules):
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with mock.patch.dict(vars(torch.jit), script=getattr(torch.jit, "script", lambda function: function)):
        for module in modules:
            importlib.import_module(module)
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))  # loads the compiler
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                check_without(*json.loads(line))
                print('""', file=answers)
            except BaseException:  # pytest's own failures are not Exceptions
                print(json.dumps(traceback.format_exc()), file=answers)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps(f"ended with the status {status}"), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1:])
