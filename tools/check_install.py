"""Installs the last commit in each way that a user can, from empty virtual environments, and trains with it.

Run it before a release. It needs git, pip's index, and about 7 GB of disk for each environment. The builds
obey the caller's variables, such as TURBOFAN_CPU_ONLY and CC. It needs no installed turbofan.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = "2.11.0"
WHEEL_LIMIT_MB = 40
C_EXAMPLE_PRINTS = "2.00 0.00 0.00 0.00\n1.00 -2.00 3.00 -4.00\n"


def run(*command: str | Path, cwd: Path, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode != 0:
        sys.exit(f"{result.stdout}\nThis failed in {cwd}: {shlex.join(map(str, command))}")
    return result.stdout


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def c_example_prints(native: Path, folder: Path) -> str:
    """Compiles and runs tests/c_example.c as docs/install.md says to."""
    flags = [f"-I{native / 'include'}", f"-L{native}", f"-Wl,-rpath,{native}", "-lturbofan"]
    run("cc", ROOT / "tests" / "c_example.c", *flags, "-o", "c_example", cwd=folder)
    return run(folder / "c_example", cwd=folder)


@dataclass(frozen=True)
class Venv:
    """Its commands run in `work`, away from any source of turbofan."""

    work: Path
    name: str

    def create(self, python: str) -> None:
        if not (self.work / self.name).exists():
            run(python, "-m", "venv", self.name, cwd=self.work)

    @property
    def environment(self) -> dict[str, str]:
        folder = self.work / self.name
        return os.environ | {
            "VIRTUAL_ENV": str(folder),
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "TURBOFAN_CACHE": str(self.work / "cache"),
            "UV_CACHE_DIR": str(self.work / "uv-cache"),
        }

    def run(self, *command: str | Path, cwd: Path | None = None) -> str:
        return run(*command, cwd=cwd or self.work, environment=self.environment)

    def find(self, pattern: str) -> Path:
        (path,) = (self.work / self.name).glob(f"lib/*/site-packages/{pattern}")
        return path

    @property
    def torch(self) -> str:
        return self.find("torch-*.dist-info").stem

    def install_and_train(self, requirement: str, installer: str = "pip") -> None:
        def torch_files() -> tuple[str, int]:
            return self.torch, self.find("torch/__init__.py").stat().st_mtime_ns

        before = torch_files()
        self.run("pip", "uninstall", "--yes", "turbofan")
        self.run(*installer.split(), "install", requirement)
        require(torch_files() == before, f"{installer} install {requirement} leaves {before[0]} alone")
        self.require_learning(self.run("python", ROOT / "examples" / "train_gpt.py", "--steps", "10"))

    def require_learning(self, report: str) -> None:
        first, last = map(float, re.findall(r"^(?:first|mean) loss.*: (\S+)$", report, re.MULTILINE))
        require(last < 0.9 * first, f"under {self.torch}, the loss falls from {first} to {last}")


def fresh_clone(work: Path) -> Path:
    shutil.rmtree(work / "clone", ignore_errors=True)
    run("git", "clone", ROOT, "clone", cwd=work)
    return work / "clone"


def check_readme(venv: Venv, quick: bool) -> None:
    clone = fresh_clone(venv.work)
    block = (clone / "README.md").read_text().split("```sh\n")[1].partition("```")[0]
    train, test = (line.partition("#")[0].strip() for line in block.splitlines())
    if quick:
        train, test = f"{train} --steps 10", f"{test} tests/c/test_api.py tests/nn/test_nn.py"
    venv.require_learning(venv.run("sh", "-c", train, cwd=clone))
    summary = venv.run("sh", "-c", test, cwd=clone).splitlines()[-1].strip("= ")
    require("passed" in summary, f"{test} in {venv.name}: {summary}")


def build_distributions(venv: Venv) -> tuple[Path, Path]:
    """The sdist, and the wheel built from it."""
    dist = venv.work / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    venv.run("pip", "install", "build")
    venv.run("python", "-m", "build", "--outdir", dist, fresh_clone(venv.work))
    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
    megabytes = wheel.stat().st_size / 1e6
    require(megabytes < WHEEL_LIMIT_MB, f"the wheel has {megabytes:.1f} MB")
    return sdist, wheel


def check_first_import(venv: Venv) -> None:
    """With no binding for this torch: a builder is killed, and then eight processes import at once."""
    cache = venv.work / "cache"
    stem = f"binding-{venv.torch.replace('-', '')}*"
    for earlier in cache.glob(f"{stem}.so"):
        earlier.unlink()

    def start(**variables: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["python", "-m", "turbofan"],
            cwd=venv.work,
            env=venv.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    for name, value in (("CXX", "no-such-compiler"), ("TURBOFAN_CACHE", f"{os.devnull}/cache")):
        report = start(**{name: value}).communicate()[0]
        message = report.splitlines()[-1]
        require(name in message and report.count("Traceback") == 1, f"{name}={value} gives {message}")

    victim = start()
    while victim.poll() is None and not any(cache.glob(f"{stem}-objects-*/*.cpp")):
        time.sleep(0.1)
    time.sleep(3)
    require(victim.poll() is None, "a process is in the middle of the build, and is killed")
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()

    reports = [process.communicate()[0] for process in [start() for _ in range(8)]]
    failures = [report for report in reports if "attention: native" not in report]
    require(not failures, "".join(["eight processes import at once", *failures[:1]]))
    require(sum("building the binding" in report for report in reports) == 1, "one of them builds")
    require(sorted(path.suffix for path in cache.glob(stem)) == [".lock", ".so"], "no objects are left")


def check_routes(oldest: Venv, newest: Venv) -> None:
    sdist, wheel = build_distributions(oldest)
    oldest.run("pip", "install", f"torch=={OLDEST_TORCH}")
    oldest.run("pip", "install", "--no-deps", "--force-reinstall", wheel)
    check_first_import(oldest)
    clone = fresh_clone(oldest.work)
    for route in (f"{clone}[megatron]", f"git+{clone.as_uri()}", str(sdist)):
        oldest.install_and_train(route)
    oldest.run("pip", "install", "uv")
    oldest.install_and_train(str(sdist), "uv pip")
    for venv in (oldest, newest):
        venv.install_and_train(str(wheel))
    natives = [venv.find("turbofan/_native") for venv in (oldest, newest)]
    require(
        len({(native / "libturbofan.so").read_bytes() for native in natives}) == 1,
        f"{oldest.torch} and {newest.torch} ran the same library",
    )
    require(c_example_prints(natives[0], oldest.work) == C_EXAMPLE_PRINTS, "a C program uses it")
    require(oldest.find("turbofan/py.typed"), "py.typed is installed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.check_install", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the environments; a second run reuses them")
    parser.add_argument(
        "--python",
        nargs="+",
        default=["python3.11", "python3.12"],
        help="each runs the README's commands, and the last also the other routes; default: %(default)s",
    )
    parser.add_argument("--quick", action="store_true", help="shortens the README's training and tests")
    arguments = parser.parse_args()
    for python in arguments.python:
        if shutil.which(python) is None:
            parser.error(f"--python has {python}, which is not on PATH")
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    # Before any install, since pyenv puts names on PATH that do not run.
    versions = {python: run(python, "--version", cwd=work).split()[1] for python in arguments.python}

    for python, version in versions.items():
        newest = Venv(work, f"newest-torch-{version}")
        newest.create(python)
        check_readme(newest, arguments.quick)
    oldest = Venv(work, f"oldest-torch-{version}")
    oldest.create(python)
    check_routes(oldest, newest)
    print("All installs work.")


if __name__ == "__main__":
    main()
