"""`torchrun ... -m turbofan.megatron SCRIPT ARGS`: runs a Megatron script, unedited, after `install()`."""

import runpy
import sys
from pathlib import Path

from . import install


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: torchrun ... -m turbofan.megatron SCRIPT [ARGS ...]")
    install()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # as `python SCRIPT` has it
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
