"""The manual's examples run, its signatures are the code's, and its links lead somewhere.

A block fenced as `python` is an example, and one fenced as `py` lists signatures.
"""

import inspect
import os
import re
import socket
import subprocess
import sys

import pytest
import torch

import turbofan
import turbofan.megatron
from tests import ROOT
from tests.hf.models import pretrained_folder
from turbofan._compat.megatron import ENGINES_PROVIDER

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RANKS = {"distributed.md": 4}


def blocks(page, language):
    return [block for block in FENCED.finditer(page.read_text()) if block[1] == language]


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name)


def program_of(page):
    """The page's examples, each on its own lines, so that a traceback points into the page.

    An older Megatron runs all but those that name `install()`.
    """
    program = ""
    for block in blocks(page, "python"):
        if "install()" in block[2] and not ENGINES_PROVIDER.applies:
            continue
        program += "\n" * (block.string.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


@pytest.fixture
def torchrun_variables():
    """All but the ranks. As under torchrun, the store is the parent's."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    variables = {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    yield variables
    del store


@pytest.mark.programs
@pages_with("python")
def test_examples_run_on_the_cpu(page, tmp_path, torchrun_variables):
    program = program_of(page)
    for model in re.findall(r'from_pretrained\(\s*"([^"]+)"', program):
        pretrained_folder(model)
    script, log = tmp_path / f"{page.stem}_md.py", tmp_path / "log"
    script.write_text(program)
    size = RANKS.get(page.name, 1)
    common = os.environ | torchrun_variables | {"WORLD_SIZE": str(size)}
    common |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, script],
                env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=output,
                stderr=output,
            )
            for rank in range(size)
        ]
    try:
        for process in processes:
            assert process.wait(300) == 0, log.read_text()
    finally:
        for process in processes:
            process.kill()


def documented_calls(page):
    """Each name, with its parameters as the page spells them."""
    for block in blocks(page, "py"):
        listing = re.sub(r"#.*", "", block[2])
        for name, parameters in re.findall(r"^([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", listing, re.MULTILINE):
            yield name, [part.strip() for part in re.findall(r"(?:[^,(]|\([^)]*\))+", parameters)]


def function_named(name):
    modules = [turbofan, turbofan.nn, turbofan.optim, turbofan.megatron]
    owners = [*modules, turbofan.nn.RMSNorm, turbofan.nn.FusedRMSNorm]
    name = name.rpartition(".")[2]
    return next(getattr(owner, name) for owner in owners if hasattr(owner, name))


def spelled(function):
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        bare = str(parameter.replace(annotation=parameter.empty))
        parts += [] if bare == "self" else [bare]
    return " ".join(parts) + " "


@pages_with("py")
def test_signatures_are_the_codes(page):
    """`...` stands for any run of parameters."""
    calls = list(documented_calls(page))
    assert calls
    for name, parts in calls:
        pattern = ""
        for part in filter(None, parts):
            keyword, _, default = part.partition("=")
            text = f"{keyword}={eval(default)!r}" if default else keyword
            pattern += "(.* )?" if part == "..." else re.escape(f"{text} ")
        actual = spelled(function_named(name))
        assert re.fullmatch(pattern, actual), f"{name} takes {actual}"


def test_the_reference_lists_every_operator():
    operators = {name for name in turbofan.__all__ if inspect.isfunction(getattr(turbofan, name))}
    assert operators <= {name for name, _ in documented_calls(ROOT / "docs" / "operators.md")}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = FENCED.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    folders = "benchmarks|csrc|examples|kernels|python|tests|tools"
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/.*]*[\w/]", page.read_text()):
        assert list(ROOT.glob(path)), path


@pytest.mark.parametrize("chart", ["attention", "steps"])
def test_the_chart_shows_the_table(chart):
    command = [sys.executable, f"benchmarks/plot_{chart}.py", "docs/performance.md"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == (ROOT / f"docs/{chart}.svg").read_text()


def test_the_readme_is_short_and_names_every_page():
    text = (ROOT / "README.md").read_text()
    assert text.count("\n") < 150
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []
