"""A CPU emulator of the GPU instructions that the kernels use: `python -m tests.emulator --help`."""
