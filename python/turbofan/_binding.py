"""Builds and loads the binding, the only native code that depends on torch's ABI.

The package ships libturbofan.so and the binding's source. The binding is compiled once for each
build of torch: at install if torch is importable then, else at the first import.
"""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from . import _compile

NATIVE = Path(__file__).parent / "_native"
LIBRARY = "libturbofan.so"
CACHE_HINT = "Set TURBOFAN_CACHE to a folder that you can write to."


def cache_directory() -> Path:
    if chosen := os.environ.get("TURBOFAN_CACHE"):
        return Path(chosen).expanduser()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches.startswith("~"):  # a container's user may have no home
        raise _compile.BuildError(f"turbofan finds no home folder to build its binding in. {CACHE_HINT}")
    return Path(caches) / "turbofan"


def compiler_flags() -> list[str]:
    abi = int(torch.compiled_with_cxx11_abi())
    return ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]


def torch_header_flags() -> list[str]:
    """The macro keeps autograd's headers from declaring every ATen operator, which is slow to compile."""
    return ["-isystem", str(Path(torch.__file__).parent / "include"), "-DAT_PER_OPERATOR_HEADERS"]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def binding_name(native: Path) -> str:
    """A file name that changes with the binding's source and with the build of torch."""
    identity = [torch.__version__, torch.version.git_version, platform.machine(), *compiler_flags()]
    digest = hashlib.sha256(repr(identity).encode())
    for source in [*_files(native / "include"), *_files(native / "torch")]:
        digest.update(source.read_bytes())
    return f"binding-torch{torch.__version__}-{digest.hexdigest()[:16]}.so"


def families(sources: Path) -> list[Path]:
    return sorted(folder for folder in (sources / "torch").iterdir() if any(folder.rglob("*.cpp")))


def deal(folders: list[Path], count: int) -> list[list[Path]]:
    """At most `count` shares of about equal size: the largest folder left goes to the smallest share."""
    sizes = {folder: sum(file.stat().st_size for file in _files(folder)) for folder in folders}
    shares: list[list[Path]] = [[] for _ in folders[:count]]
    for folder in sorted(folders, key=sizes.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(folder)
    return shares


def merge(folders: list[Path], source: Path) -> Path:
    """Writes a source that includes the folders' own, which then share one parse of torch's headers."""
    files = (file.relative_to(folder.parent) for folder in folders for file in sorted(folder.rglob("*.cpp")))
    text = "".join(f'#include "{file}"\n' for file in files)
    if not source.exists() or source.read_text() != text:
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    return source


def source_flags(sources: Path) -> list[str]:
    return [f"-I{sources / 'include'}", "-iquote", str(sources / "torch"), *torch_header_flags()]


def build(sources: Path, library: Path, objects: Path, target: Path, *, incremental: bool = False) -> None:
    """Compiles `sources`/torch against `sources`/include and this torch, and links `target`.

    An incremental build is slower the first time, and then compiles only the families that changed.
    """
    compiler = _compile.find_compiler("CXX", "c++")
    root = Path(torch.__file__).parent
    folders = families(sources)
    shares = deal(folders, len(folders) if incremental else _compile.jobs())
    files = [merge(share, objects / f"{share[0].name}.cpp") for share in shares]
    command = [*compiler, *compiler_flags(), *source_flags(sources)]
    units = [_compile.Unit(file, file.with_suffix(".o"), command) for file in files]
    _compile.compile_stale(units)
    # No run path: all are loaded already, and are found by their sonames. libtorch has no symbols of its
    # own, but brings torch's GPU library into scope, if there is one.
    libraries = [f"-L{root / 'lib'}", "-Wl,--no-as-needed", str(library), "-ltorch", "-ltorch_cpu", "-lc10"]
    _compile.link(compiler, units, libraries, target)


def _build_once(target: Path) -> None:
    """Of several processes, one builds and the rest wait. The kernel frees a dead holder's lock."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"turbofan: waiting for another process to build {target}", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _compile.is_whole(target):
            return
        _compile.find_compiler("CXX", "c++")  # or the next line would promise what cannot happen
        print(
            f"turbofan: building the binding for torch {torch.__version__} in {target.parent}. "
            "This happens once and takes a minute or two.",
            file=sys.stderr,
            flush=True,
        )
        # A killed builder's compilers may still be running, so each attempt has its own folder.
        prefix = f"{target.stem}-objects-"
        for abandoned in target.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as objects:
            build(NATIVE, NATIVE / LIBRARY, Path(objects), target)


def find_or_build() -> Path:
    """The package's own binding, or else the cache's. A damaged one counts as missing."""
    shipped = NATIVE / binding_name(NATIVE)
    if _compile.is_whole(shipped):
        return shipped
    cached = None
    try:
        cached = cache_directory() / shipped.name
        if not _compile.is_whole(cached):
            _build_once(cached)
        return cached
    except _compile.BuildError as error:
        obstacle = str(error)
    except OSError as error:
        obstacle = f"turbofan cannot build its binding in {cache_directory()}: {error}. {CACHE_HINT}"
    if os.path.exists(shipped):
        obstacle += f"\n{shipped} is damaged, hence this build. Reinstalling turbofan also mends that."
    elif cached and os.path.exists(cached):
        obstacle += f"\n{cached} is damaged or unreadable, hence this build. Delete it, or copy it anew."
    raise _compile.BuildError(obstacle)


def _hip_runtimes() -> set[str]:
    if not torch.version.hip:
        return set()
    return set(re.findall(r"/.*/libamdhip64\S*", Path("/proc/self/maps").read_text()))


def open_library(path: Path) -> ctypes.CDLL:
    """The library must share torch's HIP runtime, since no other one knows torch's streams."""
    torchs = _hip_runtimes()
    library = ctypes.CDLL(str(path))
    if torchs and (ours := _hip_runtimes() - torchs):
        raise ImportError(
            f"turbofan was built for {ours.pop()}, but torch uses {torchs.pop()}. "
            f"Reinstall turbofan with ROCM_HOME set to a ROCm like torch's (HIP {torch.version.hip})."
        )
    return library


def load() -> ctypes.CDLL:
    """Registers torch.ops.turbofan, and returns the C library."""
    if not (NATIVE / LIBRARY).exists():
        raise ImportError(
            f"turbofan's native library is missing from {NATIVE}. Install the package "
            "(pip install . in its source folder) rather than importing it from source."
        )
    if not _compile.is_whole(NATIVE / LIBRARY):
        raise ImportError(f"{NATIVE / LIBRARY} is damaged. Remove turbofan and install it again.")
    library = open_library(NATIVE / LIBRARY)
    torch.ops.load_library(str(find_or_build()))  # type: ignore[no-untyped-call]
    return library
