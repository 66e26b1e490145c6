"""Building the binding at the first import. tools/check_install.py does the same with a real compiler."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.ranks import process_context
from turbofan import _binding
from turbofan._compile import BuildError, is_whole

pytestmark = pytest.mark.programs

# The output is the last argument. Objects are empty, and the link gives the binding that is in use.
STAND_IN_COMPILER = """#!/bin/sh
for output; do :; done
echo "$output" >> {folder}/outputs
while [ -e {folder}/hold ]; do sleep 0.05; done
case " $* " in
    *" -shared "*) cp {binding} "$output" ;;
    *) [ -z "$PREPROCESS" ] || c++ -E "$@" && : > "$output" && : > "${{output%.o}}.d" ;;
esac
"""


@pytest.fixture
def package(tmp_path):
    """A copy that has no binding yet."""
    generated = shutil.ignore_patterns("binding-*", "__pycache__")
    return shutil.copytree(_binding.NATIVE.parent, tmp_path / "site packages" / "turbofan", ignore=generated)


@pytest.fixture
def settings(tmp_path):
    compiler = tmp_path / "compiler"
    paths = {"folder": tmp_path, "binding": _binding.find_or_build()}
    compiler.write_text(STAND_IN_COMPILER.format_map({k: shlex.quote(str(v)) for k, v in paths.items()}))
    compiler.chmod(0o755)
    return {"CXX": shlex.quote(str(compiler)), "TURBOFAN_CACHE": str(tmp_path / "cache")}


@pytest.fixture
def find_or_build(package, settings, monkeypatch):
    """In this process, with the given variables."""
    monkeypatch.setattr(_binding, "NATIVE", package / "_native")

    def call(**variables):
        for name, value in (settings | variables).items():
            monkeypatch.setenv(name, value)
        return _binding.find_or_build()

    return call


def test_the_first_import_builds_from_the_packages_own_source(package, settings, tmp_path):
    environment = os.environ | settings | {"PREPROCESS": "1"}
    command = [sys.executable, "-m", "turbofan"]
    result = subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True)
    assert "building the binding" in result.stderr
    assert f"binding: {tmp_path / 'cache'}/binding-" in result.stdout, result.stderr
    assert "attention: native" in result.stdout


def importer(native, settings, messages):
    os.environ.update(settings)
    _binding.NATIVE = native
    with messages.open("w") as sys.stderr:
        assert _binding.find_or_build().stat().st_size > 0


def wait_until(condition):
    """pytest's time-out ends a wait that is in vain."""
    while not condition():
        time.sleep(0.05)


def test_eight_importers_share_one_build_and_outlive_a_killed_builder(package, settings, tmp_path):
    logs = [tmp_path / f"{number}.log" for number in range(9)]
    for path in (*logs, tmp_path / "hold", tmp_path / "outputs"):
        path.touch()
    arguments = [(package / "_native", settings | {"MAX_JOBS": "1"}, log) for log in logs]
    victim, *others = [process_context().Process(target=importer, args=a, daemon=True) for a in arguments]

    def compilers_started():
        return len((tmp_path / "outputs").read_text().splitlines())

    try:
        victim.start()
        wait_until(compilers_started)
        for process in others:
            process.start()
        wait_until(lambda: all("waiting for another process" in log.read_text() for log in logs[1:]))
        victim.kill()  # its compiler lives on, and must not hold the lock
        wait_until(lambda: compilers_started() == 2)
    finally:
        (tmp_path / "hold").unlink()
    for process in others:
        process.join()
    assert [process.exitcode for process in others] == [0] * 8
    assert sum("building the binding" in log.read_text() for log in logs[1:]) == 1
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".lock", ".so"]


def test_each_torch_gets_a_binding_that_then_needs_no_compiler(find_or_build, monkeypatch):
    first = find_or_build()
    with monkeypatch.context() as upgraded:
        upgraded.setattr("torch.__version__", "99.0.0")
        second = find_or_build()
        assert find_or_build(CXX="no-such-compiler") == second != first
    assert find_or_build(CXX="no-such-compiler") == first


def test_a_failed_build_leaves_no_binding(find_or_build, tmp_path):
    with pytest.raises(BuildError, match="This command failed:\nfalse "):
        find_or_build(CXX="false")
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]
    assert find_or_build().exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "no-such-compiler"}, "needs the compiler 'no-such-compiler'.* name it in CXX"),
        ({"TURBOFAN_CACHE": f"{os.devnull}/cache"}, "in /dev/null/cache: .* Set TURBOFAN_CACHE"),
        ({"TURBOFAN_CACHE": "", "XDG_CACHE_HOME": ""}, "no home folder .* Set TURBOFAN_CACHE"),
    ],
)
def test_an_obstacle_gets_one_message(find_or_build, monkeypatch, capsys, variables, message):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as it does for a user with no home
    with pytest.raises(BuildError, match=message) as raised:
        find_or_build(**variables)
    assert raised.value.__cause__ is None
    assert raised.value.__context__ is None or raised.value.__suppress_context__
    assert capsys.readouterr().err == ""


def zeroed(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


DAMAGE = {
    "empty": lambda data: b"",
    "header alone": lambda data: data[:64],
    "first half": lambda data: data[: len(data) // 2],
    "short of 100 bytes": lambda data: data[:-100],
    "zeros": lambda data: bytes(len(data)),
    "last page zeroed": lambda data: zeroed(data, len(data) - 4096, len(data)),
    "inner page zeroed": lambda data: zeroed(data, 4096, 8192),
    "one bit flipped": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@each_damage
@pytest.mark.parametrize("place", ["cache", "package"])
def test_a_damaged_binding_is_built_again(find_or_build, place, damage):
    cached = find_or_build()
    whole = cached.read_bytes()
    damaged = cached if place == "cache" else _binding.NATIVE / cached.name
    cached.unlink()
    damaged.write_bytes(damage(whole))
    with pytest.raises(BuildError, match=f"needs the compiler .*\n{re.escape(str(damaged))} is damaged"):
        find_or_build(CXX="no-such-compiler")
    assert find_or_build().read_bytes() == whole
    assert find_or_build(CXX="no-such-compiler") == cached


@each_damage
def test_a_damaged_library_is_not_loaded(package, monkeypatch, damage):
    monkeypatch.setattr(_binding, "NATIVE", package / "_native")
    library = _binding.NATIVE / _binding.LIBRARY
    library.write_bytes(damage(library.read_bytes()))
    with pytest.raises(ImportError, match=r"libturbofan\.so is damaged\. .* install it again"):
        _binding.load()


def test_stripping_is_no_damage(tmp_path):
    stripped = tmp_path / "stripped.so"
    subprocess.run(["strip", "-o", stripped, _binding.find_or_build()], check=True)
    assert is_whole(stripped)
    stripped.write_bytes(stripped.read_bytes()[:-1])
    assert not is_whole(stripped)


def test_a_binding_is_on_the_disk_before_it_has_its_name(find_or_build, monkeypatch, tmp_path):
    seen = []

    def fsync(descriptor):
        seen.append((os.fstat(descriptor).st_size, list((tmp_path / "cache").glob("*.so"))))

    monkeypatch.setattr(os, "fsync", fsync)
    size = find_or_build().stat().st_size
    assert seen == [(size, [])]


def test_a_second_hip_runtime_is_refused(monkeypatch, tmp_path):
    def empty_library(name, *needed):
        flags = [f"-Wl,-soname,{name},-rpath,{tmp_path},--no-as-needed", *needed]
        subprocess.run(["cc", "-shared", *flags, "-xc", os.devnull, "-o", tmp_path / name], check=True)
        return tmp_path / name

    torchs, other = empty_library("libamdhip64.so.98"), empty_library("libamdhip64.so.99")
    ctypes.CDLL(str(torchs))
    monkeypatch.setattr("torch.version.hip", "98.0")
    _binding.open_library(empty_library("matching.so", torchs))
    with pytest.raises(ImportError, match=r"built for .*\.so\.99, but torch uses .* ROCM_HOME .*HIP 98\.0"):
        _binding.open_library(empty_library("mismatched.so", other))


def test_import_leaves_megatron_and_transformers_alone():
    code = (
        "import sys, turbofan; print([name for name in ('megatron', 'transformers') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
