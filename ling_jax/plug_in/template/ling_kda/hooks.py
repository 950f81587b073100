"""Rebinds the KDA functions in the modules that hold Ling's layer, when those are imported.

Plug-ins load before vllm-ascend has patched vLLM, and in processes that have no device. Importing
a layer then would give it unpatched functions, so this waits for vLLM to import it.
"""

import logging
import sys
from collections.abc import Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from . import functions
from .launches import Unserved

NAMES = ("chunk_kda", "fused_recurrent_kda", "fused_recurrent_kda_fwd")
# Each layer's module, and the one in which its stock functions are looked up at every call, since
# vllm-ascend may yet replace them there.
LAYERS = {
    "vllm.model_executor.models.bailing_moe_v3": "vllm.third_party.flash_linear_attention.ops.kda",
    "vllm_ascend.ops.bailing_moe_v3_kda": None,  # the recipe's
}

_logger = logging.getLogger("vllm.ling_kda")  # vLLM prints only what is under its own logger


@cache
def register() -> None:
    """The entry point. vLLM calls it in every process, and may call it again."""
    sys.meta_path.insert(0, _Finder())
    for name in LAYERS.keys() & sys.modules.keys():
        _rebind(sys.modules[name])


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in LAYERS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _rebind(module)


def _rebind(layer: ModuleType) -> None:
    names = [name for name in NAMES if hasattr(layer, name)]
    for name in names:
        _replace(layer, name)
    if names:
        _logger.info("ling_kda replaces %s in %s.", ", ".join(names), layer.__name__)
    else:
        _logger.warning("ling_kda found no KDA function to replace in %s.", layer.__name__)


def _replace(layer: ModuleType, name: str) -> None:
    ours = getattr(functions, name)
    original = getattr(layer, name)
    source = sys.modules.get(LAYERS[layer.__name__] or "")
    # If the layer's copy has been patched by itself, that patch is the stock function.
    is_copy = getattr(source, name, None) is original

    def serve(*arguments: object, **keywords: object) -> object:
        try:
            return ours(*arguments, **keywords)
        except Unserved as reason:
            _log_once(name, str(reason))
        stock = getattr(source, name) if is_copy else original
        return stock(*arguments, **keywords)

    setattr(layer, name, serve)


@cache
def _log_once(name: str, reason: str) -> None:
    _logger.warning("ling_kda leaves such calls to the stock %s. %s", name, reason)
