"""`torchrun ... -m turbofan.megatron SCRIPT ARGS`: runs a Megatron script, unedited, after `install()`."""

import runpy
import sys
from pathlib import Path

from . import install
from ._cpu_launcher import follow_backend
from ._launcher import RefusedFlags


def main() -> None:
    try:
        install()
        follow_backend()
    except RuntimeError as error:  # for this release of Megatron
        sys.exit(str(error))
    sys.argv.pop(0)
    try:
        runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")
    except RefusedFlags as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
