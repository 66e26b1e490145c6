"""Finds the script of `python -m turbofan.megatron SCRIPT`, before this package imports Megatron.

A checkout of Megatron-LM has its `megatron` beside its scripts, and `python SCRIPT` takes that one.
"""

import sys
from pathlib import Path

_USAGE = "usage: torchrun ... -m turbofan.megatron SCRIPT [ARGS ...]"


def is_being_launched() -> bool:
    """While Python imports the package that -m names, `sys.argv` begins with "-m"."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __package__


def look_beside_script() -> None:
    """Gives `sys.path` the first entry that `python SCRIPT` would."""
    script = sys.argv[1] if len(sys.argv) > 1 else "-"
    if script in ("-h", "--help"):
        print(_USAGE)
        sys.exit()
    if script.startswith("-") or not Path(script).is_file():
        print(_USAGE if script.startswith("-") else f"{__package__}: no such file: {script}", file=sys.stderr)
        sys.exit(2)
    if not getattr(sys.flags, "safe_path", False):
        sys.path.pop(0)
        sys.path.insert(0, str(Path(script).resolve().parent))


if is_being_launched():
    look_beside_script()
