"""Disk cache of each case's gland segmentation and features, computed by models that exclude its patient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np

import prostate_cad
from prostate_cad.detection import preprocessing
from prostate_cad.detection.model.manifest import compute_checksum
from prostate_cad.detection.recipes.recipe import FeatureMaps, ReferenceData
from prostate_cad.detection.segmentation.registry import get_segmenter_class
from prostate_cad.detection.segmentation.segmenter import Segmenter
from prostate_cad.errors import NotAnalysableError, UnreadableFileError
from prostate_cad.imaging.scan import MrSequence, Scan
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.training import metrics
from prostate_cad.training.baseline import find_high_b_peaks
from prostate_cad.training.cases import LabelledCase, assign_folds
from prostate_cad.training.learners import SEED, Samples
from prostate_cad.training.progress import ProgressCallback, ignore_progress, map_with_progress
from prostate_cad.training.recipes.config import TrainingConfig

Variant = frozenset[MrSequence]
T = TypeVar("T")
_REFERENCE_FOLD_COUNT = 3
_BaselinePeaks = tuple[Array, Array]


@dataclass(frozen=True, eq=False)
class StudyFeatures:
    """One case's data for one variant. The feature maps stay on disk so that thousands of cases fit in memory."""

    case: LabelledCase
    ground_truth: metrics.GroundTruth
    samples: Samples
    maps_path: Path
    baseline_outcome: metrics.Outcome | None
    """The untrained baseline's outcome; None without diffusion."""

    def load_maps(self) -> FeatureMaps:
        features: FeatureMaps = joblib.load(self.maps_path)
        return features


@dataclass(frozen=True)
class FeatureStore:
    config: TrainingConfig
    cases: Sequence[LabelledCase]
    data_directory: Path
    segmenter_directory: Path
    cache_directory: Path
    on_progress: ProgressCallback = ignore_progress
    fixed_reference: ReferenceData | None = None
    """A trained bundle's reference data, for evaluating the bundle without refitting."""

    def get_studies(self, variant: Variant) -> list[StudyFeatures]:
        """Return the features of the labelled cases that have the sequences of `variant`."""
        studies = (features_by_variant[variant] for features_by_variant in self._features_by_case)
        return [study for study in studies if isinstance(study, StudyFeatures)]

    def get_exclusion_reasons(self, variant: Variant) -> dict[str, str]:
        """Return the exclusion reason, by case name, for each case that `get_studies` omits."""
        return {
            case.name: reason
            for case, features_by_variant in zip(self.cases, self._features_by_case, strict=True)
            if isinstance(reason := features_by_variant[variant], str)
        }

    def get_reference(self, excluded_patients: frozenset[str] = frozenset()) -> ReferenceData:
        if self.fixed_reference is not None:
            return self.fixed_reference
        cases = [case for case in self.cases if case.patient not in excluded_patients]
        return self.get_or_compute_entry(
            "reference",
            (self.config.recipe.name, [case.fingerprint for case in cases], sorted(excluded_patients)),
            lambda: self.config.fit_reference(cases, self.data_directory, excluded_patients),
        )

    def preprocess_case(self, case: LabelledCase, scan: Scan | None = None) -> preprocessing.PreprocessedScan:
        """Preprocess `case` as in detection, but without the anatomy check, which rejects usable cropped images."""
        recipe = self.config.recipe
        scan = scan or case.read_scan(recipe.input_sequences)
        scan = replace(scan, t2=scan.t2.to_canonical())
        zones: Volume = self.get_or_compute_entry(
            "gland",
            (case.fingerprint, self._segmenter_checksum),
            lambda: self._segmenter.exclude_patient(case.patient).segment(scan.t2),
        )
        return preprocessing.preprocess_scan(scan, zones, recipe.input_sequences, recipe.should_correct_motion)

    @cached_property
    def _segmenter(self) -> Segmenter:
        return get_segmenter_class(self.config.recipe.gland_method).load(self._segmenter_path)

    @cached_property
    def _segmenter_checksum(self) -> str:
        return compute_checksum(self._segmenter_path)

    @property
    def _segmenter_path(self) -> Path:
        return self.segmenter_directory / get_segmenter_class(self.config.recipe.gland_method).FILE_NAME

    @cached_property
    def _features_by_case(self) -> list[dict[Variant, StudyFeatures | str]]:
        fold_by_patient = assign_folds(self.cases, _REFERENCE_FOLD_COUNT)
        references = [
            self.get_reference(frozenset(patient for patient, index in fold_by_patient.items() if index == fold_index))
            for fold_index in range(_REFERENCE_FOLD_COUNT)
        ]
        return map_with_progress(
            lambda case: self._get_case_features(case, references[fold_by_patient[case.patient]]),
            self.cases,
            "Features",
            self.on_progress,
        )

    def _get_case_features(self, case: LabelledCase, reference: ReferenceData) -> dict[Variant, StudyFeatures | str]:
        recipe = self.config.recipe
        case_key = (recipe.name, case.fingerprint, self._segmenter_checksum, reference)
        maps_paths = {variant: self._get_cache_path("maps", (case_key, sorted(variant))) for variant in recipe.variants}
        if case.significant is None:
            return dict.fromkeys(maps_paths, "It has no grade, lesion mask or mark.")
        samples_by_variant, baseline_peaks = self.get_or_compute_entry(
            "samples", case_key, lambda: self._extract_samples(case, reference, maps_paths)
        )
        ground_truth = metrics.reference_of(case)
        baseline_outcome = baseline_peaks and metrics.match(ground_truth, *baseline_peaks, rule=self.config.hit_rule)
        return {
            variant: StudyFeatures(case, ground_truth, samples, maps_paths[variant], baseline_outcome)
            if isinstance(samples, Samples)
            else samples
            for variant, samples in samples_by_variant.items()
        }

    def _extract_samples(
        self, case: LabelledCase, reference: ReferenceData, maps_paths: dict[Variant, Path]
    ) -> tuple[dict[Variant, Samples | str], _BaselinePeaks | None]:
        """Write each variant's maps to `maps_paths`; return its samples or exclusion reason, and baseline peaks."""
        recipe = self.config.recipe
        samples_by_variant: dict[Variant, Samples | str] = {}
        baseline_peaks = None
        try:
            scan = case.read_scan(recipe.input_sequences)
            if reason := preprocessing.get_no_variant_reason(scan, recipe.variants):
                return dict.fromkeys(maps_paths, reason), None
            preprocessed_scan = self.preprocess_case(case, scan)
            if preprocessed_scan.diffusion:
                baseline_peaks = find_high_b_peaks(preprocessed_scan.diffusion, preprocessed_scan.zones)
            for variant, path in maps_paths.items():
                if reason := preprocessing.get_unusable_reason(preprocessed_scan.scan, variant):
                    samples_by_variant[variant] = reason
                    continue
                features = recipe.compute_voxel_features(preprocessed_scan, variant, reference)
                _write_cache_file(features, path)
                rng = np.random.default_rng([SEED, *case.name.encode()])
                samples_by_variant[variant] = self.config.sample_voxels(features, case, rng)
        except (NotAnalysableError, UnreadableFileError) as error:
            samples_by_variant = dict.fromkeys(maps_paths, str(error)) | samples_by_variant
        return samples_by_variant, baseline_peaks

    def _get_cache_path(self, namespace: str, key: object) -> Path:
        return self.cache_directory / namespace / f"{joblib.hash((_get_source_checksums(), key))}.joblib"

    def get_or_compute_entry(self, namespace: str, key: object, compute_value: Callable[[], T]) -> T:
        path = self._get_cache_path(namespace, key)
        if not path.exists():
            _write_cache_file(compute_value(), path, should_compress=namespace == "gland")
        value: T = joblib.load(path)
        return value


@cache
def _get_source_checksums() -> list[str]:
    """Return the source checksums for the cache key: cached features must match those of the current code."""
    package_directory = Path(prostate_cad.__file__).parent
    return [compute_checksum(path) for path in sorted(package_directory.rglob("*.py"))]


def _write_cache_file(value: Any, path: Path, should_compress: bool = False) -> None:
    """Write through a temporary file so that an interrupted run leaves no partial cache entry."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    temporary_path = path.with_suffix(".partial")
    joblib.dump(value, temporary_path, compress=int(should_compress))
    temporary_path.replace(path)
