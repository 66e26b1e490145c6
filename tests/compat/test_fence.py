"""Outside turbofan._compat, no source patches another project or names what is private to one."""

import ast
import importlib
import re

import pytest

pytest.importorskip("transformers")
pytest.importorskip("turbofan.megatron")

import torch

from tests import ROOT
from tests.compat import tables  # noqa: F401
from turbofan._compat import binding, megatron, transformers

PACKAGE = ROOT / "python" / "turbofan"
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
OUTSIDE = {path: tree for path, tree in SOURCES.items() if path.parent.name != "_compat"}
TARGETS = [
    target
    for table in (binding.TORCH, megatron.MEGATRON, transformers.TRANSFORMERS)
    for row in table.rows
    for target in row.targets
]
IN_ROWS = set(re.findall(r"\w+", " ".join(TARGETS)))
PYTHONS = {*dir(type), *dir(lambda: 0), *dir(classmethod), "_getframe", "_replace"}
PYTHONS |= {"__all__", "__file__", "__func__", "__main__", "__future__", "__setstate__", "__getstate__"}
STORED = {"_extra_state", "_scales"}  # in state dicts: a key that torch documents, and the ending of ours
VERSIONS = {"package_info", "__version__", "release"}


def is_private(name):
    return re.fullmatch(r"_\w*[A-Za-z]\w*", name) and name not in PYTHONS | STORED


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def named_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.keyword(str(name)):
                yield name
            case ast.Import(names):
                yield from (part for alias in names for part in alias.name.split("."))
            case ast.ImportFrom(module, names, 0):
                yield from (*module.split("."), *(alias.name for alias in names))


OURS = (
    {name for tree in SOURCES.values() for name in defined_in(tree)} - IN_ROWS - set(dir(torch.nn.Module()))
)
OURS |= {name.partition("turbofan::")[2] for name in torch._C._dispatch_get_all_op_names()}
OURS |= {"_native", "_DOT_"}


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = (node.args or [node.func])[0] if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def breaches(tree):
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names
    }
    names = {*named_in(tree), *(node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))}
    yield from (name for name in names if is_private(name) and name not in OURS and not is_protocol(name))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, _, ast.Store() | ast.Del()) | ast.Subscript(
                owner, _, ast.Store() | ast.Del()
            ):
                pass
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
                pass
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("vars"), [owner]), "update" | "setdefault" | "pop")
            ):
                pass
            case ast.Compare() | ast.alias() if VERSIONS & set(re.findall(r"\w+", ast.unparse(node))):
                yield ast.unparse(node)
                continue
            case _:
                continue
        if root_of(owner) in imported:
            yield ast.unparse(node)


def is_protocol(name):
    """A special method, as opposed to a mark such as Megatron's on sharded parameters."""
    return name.endswith("__") and name not in IN_ROWS - {"__init__"}


def test_python_keeps_to_the_fence():
    assert {path.name: found for path, tree in OUTSIDE.items() if (found := list(breaches(tree)))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch._dynamo import config",
        "from megatron.core.utils import _kernel_make_viewless_tensor",
        "import torch; torch._C",
        "op._opname",
        "getattr(module, '_forward_hooks')",
        "hasattr(weight, '__fsdp_param__')",
        "class Norm:\n def _apply(self): pass",
        "from megatron.core import mappings; mappings.gather = None",
        "from megatron.core import mappings; setattr(mappings, name, None)",
        "import torch; vars(torch.jit)['script'] = None",
        "import torch; vars(torch.jit).setdefault('script', None)",
        "from megatron.core import package_info",
        "if MEGATRON.release < (0, 19): pass",
    ],
)
def test_the_scan_sees(source):
    assert list(breaches(ast.parse(source)))


def test_no_class_overrides_a_private_name_by_accident():
    for path, tree in OUTSIDE.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
                kind = getattr(importlib.import_module(".".join(parts).removesuffix(".__init__")), node.name)
                bases = [base for base in kind.__mro__ if not base.__module__.startswith("turbofan")]
                names = [name for name in defined_in(node) if is_private(name) and not is_protocol(name)]
                assert [name for name in names if any(hasattr(base, name) for base in bases)] == [], kind


def test_each_private_name_inside_the_fence_has_a_row():
    names = {name for path in SOURCES.keys() - OUTSIDE.keys() for name in named_in(SOURCES[path])}
    joined = " ".join(TARGETS)
    assert {name for name in names - OURS if is_private(name) and name not in joined} == set()


def test_each_private_name_in_the_binding_has_a_row():
    files = [path for path in (ROOT / "csrc" / "torch").rglob("*") if path.is_file()]
    code = re.sub(r'"(\\.|[^"\\\n])*"|//.*', "", "\n".join(path.read_text() for path in files))
    used = re.findall(r"(?:::|\.|->)(_[a-z]\w*)|::(?:impl|detail|native)::(\w+)", code)
    declared = {name for row in binding.TORCH.rows if isinstance(row, binding.Declared) for name in row.names}
    assert {underscored or internal for underscored, internal in used} - declared == set()
    assert {name for name in declared if not re.search(rf"\b{name}\b", code)} == set()
