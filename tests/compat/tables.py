"""Every module of rows, imported."""

import importlib
import pkgutil

from turbofan import _compat

TABLES = [
    importlib.import_module(f"{_compat.__name__}.{module.name}")
    for module in pkgutil.iter_modules(_compat.__path__)
]
