"""One module for each built-in layer, holding its `DECLARATION`. A new module is found by itself."""

import importlib
import pkgutil

from pycudaops.extend import Declaration


def all_declarations() -> dict[str, Declaration]:
    """Return each layer's declaration, by the layer's name."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.DECLARATION.layer.__name__: module.DECLARATION for module in modules}
