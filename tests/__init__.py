import gc
from pathlib import Path

# Importing torch, collecting cases and tracing make many objects and little garbage.
gc.set_threshold(200_000)

ROOT = Path(__file__).resolve().parent.parent
