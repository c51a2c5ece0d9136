"""Segmenters for a new bundle: trained on the cases if requested, otherwise copied from the default bundle."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib

from prostate_cad import __version__
from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.segmentation.registry import GLAND_METHODS, NETWORK_METHOD, get_segmenter_class
from prostate_cad.detection.segmentation.segmenter import Segmenter
from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Volume
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.label_maps import read_label_maps
from prostate_cad.training.progress import ProgressCallback


@dataclass(frozen=True)
class _SegmentedCase:
    case: LabelledCase

    @property
    def patient(self) -> str:
        return self.case.patient

    @property
    def t2(self) -> Volume:
        return self.case.t2

    @property
    def zones(self) -> Volume:
        zones = self.case.zones
        assert zones is not None
        return zones


def prepare_segmenters(
    methods: Collection[str],
    cases: Sequence[LabelledCase],
    data_directory: Path,
    cache_directory: Path,
    on_progress: ProgressCallback,
) -> Path:
    """Return a directory with every segmenter's file, after training those in `methods`."""
    if not methods:
        return get_default_bundle_directory()
    examples = [_SegmentedCase(case) for case in cases if case.zones_file]
    if not examples:
        raise UserError(f"No case has a zones mask, which is required to train a segmenter ({', '.join(methods)}).")
    cache_key = joblib.hash((__version__, sorted(methods), [example.case.fingerprint for example in examples]))
    segmenter_directory = cache_directory / "segmenters" / str(cache_key)
    segmenter_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    for method in GLAND_METHODS:
        path = segmenter_directory / get_segmenter_class(method).FILE_NAME
        if path.exists():
            continue
        temporary_path = path.with_stem("partial")
        if method in methods:
            _fit_segmenter(method, examples, cases, data_directory, cache_directory, on_progress).save(temporary_path)
        else:
            shutil.copyfile(get_default_bundle_directory() / path.name, temporary_path)
        temporary_path.replace(path)
    return segmenter_directory


def _fit_segmenter(
    method: str,
    examples: Sequence[_SegmentedCase],
    cases: Sequence[LabelledCase],
    data_directory: Path,
    cache_directory: Path,
    on_progress: ProgressCallback,
) -> Segmenter:
    if method == NETWORK_METHOD:
        try:
            from prostate_cad.training.segmentation.network import fit_gland_network
        except ModuleNotFoundError as error:
            raise UserError(
                "Training the gland network requires PyTorch: install prostate-cad with its `train` extra."
            ) from error
        return fit_gland_network(examples, cache_directory / "network", on_progress)
    if method == "atlas":
        from prostate_cad.training.segmentation.atlas import fit_atlas

        return fit_atlas(examples, on_progress)
    from prostate_cad.training.segmentation.mantra import fit_mantra

    label_maps = read_label_maps(data_directory, excluded_patients={case.patient for case in cases})
    return fit_mantra(examples, (label_map.zones for label_map in label_maps), on_progress)
