"""Segmenter registry. Segmenters are imported lazily, because some have slow imports."""

from importlib import import_module

from prostate_cad.detection.segmentation.segmenter import Segmenter

NETWORK_METHOD = "network"
_CLASS_NAMES = {NETWORK_METHOD: "GlandNetwork", "atlas": "Atlas", "mantra": "Mantra"}
GLAND_METHODS = tuple(_CLASS_NAMES)


def get_segmenter_class(method: str) -> type[Segmenter]:
    module = import_module(f"{__package__}.{method}")
    segmenter_class: type[Segmenter] = getattr(module, _CLASS_NAMES[method])
    return segmenter_class
