"""One file per measure, with its formula, controls, title and reading: see `definition.py`."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):  # a measure is known to the report once it is imported
    import_module(f"{__name__}.{_module.name}")
