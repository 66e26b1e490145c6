"""A CPU emulator of the sm_90 instructions that attention uses: `python -m tests.emulator --help`."""
