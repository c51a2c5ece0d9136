"""Model bundles: a recipe and its trained models.

The joblib files contain only dictionaries and arrays, never an estimator or a project class, so
library upgrades and renames do not affect them. They are still pickles: load only trusted bundles.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from prostate_cad.detection.classifiers import Classifier, FeatureTable, LinearClassifier, TreeEnsemble
from prostate_cad.detection.model.manifest import DetectorEntry, Manifest, TrainingData, compute_checksum
from prostate_cad.detection.recipes import RECIPE_NAMES, get_recipe
from prostate_cad.detection.recipes.recipe import Detector, Recipe, ReferenceData
from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.detection.segmentation.registry import NETWORK_METHOD, get_segmenter_class
from prostate_cad.detection.segmentation.segmenter import Segmenter
from prostate_cad.errors import InvalidBundleError
from prostate_cad.imaging.scan import MrSequence

DETECTORS_FILE = "detectors.joblib"
REFERENCE_FILE = "reference.joblib"
SELF_TEST_FILE = "known_answers.joblib"  # The file name is part of the bundle format.
_CLASSIFIER_TYPES: dict[str, type[Classifier]] = {"linear": LinearClassifier, "trees": TreeEnsemble}
_LIBRARIES = ("prostate-cad", "numpy", "scikit-learn", "onnxruntime")


def get_default_bundle_directory() -> Path:
    return Path(str(resources.files("models")))


@dataclass(frozen=True)
class Bundle:
    name: str
    version: str
    recipe: Recipe
    network: GlandNetwork
    """Network for the anatomy check, which every recipe runs even if `segmenter` is a different method."""
    segmenter: Segmenter
    reference: ReferenceData
    detectors: tuple[Detector, ...]
    training_data: TrainingData

    @property
    def sequences(self) -> frozenset[MrSequence]:
        """The sequences to read from a study."""
        return self.recipe.input_sequences

    @classmethod
    def load(cls, directory: Path | None = None) -> "Bundle":
        """Load and verify the bundle in `directory`, or the default bundle if it is None."""
        directory = directory or get_default_bundle_directory()
        manifest = Manifest.read(directory)
        if manifest.recipe not in RECIPE_NAMES:
            raise InvalidBundleError(f"The bundle {directory} has the unknown recipe {manifest.recipe}.")
        recipe = get_recipe(manifest.recipe)
        classifiers = [_deserialize_classifier(state) for state in joblib.load(directory / DETECTORS_FILE)]
        self_test_cases = joblib.load(directory / SELF_TEST_FILE)
        for classifier, (table, expected_predictions) in zip(classifiers, self_test_cases, strict=True):
            if not np.allclose(classifier.predict(table), expected_predictions, rtol=0, atol=1e-4):
                raise InvalidBundleError(
                    f"The bundle {directory} failed its self-test: its predictions differ from {SELF_TEST_FILE}."
                )
        detectors = tuple(
            Detector(frozenset(entry.sequences), voxel_classifier, region_classifier, entry.threshold, entry.prevalence)
            for entry, voxel_classifier, region_classifier in zip(
                manifest.detectors, classifiers[::2], classifiers[1::2], strict=True
            )
        )
        network = GlandNetwork.load(directory / GlandNetwork.FILE_NAME)
        segmenter_class = get_segmenter_class(recipe.gland_method)
        return cls(
            manifest.name,
            manifest.version,
            recipe,
            network,
            network if segmenter_class is GlandNetwork else segmenter_class.load(directory / segmenter_class.FILE_NAME),
            read_reference(directory),
            detectors,
            manifest.data,
        )


def read_reference(directory: Path) -> ReferenceData:
    return {
        name: _deserialize_classifier(value) if isinstance(value, dict) else value
        for name, value in joblib.load(directory / REFERENCE_FILE).items()
    }


def list_segmenter_files(recipe: Recipe) -> list[str]:
    return sorted({get_segmenter_class(method).FILE_NAME for method in (NETWORK_METHOD, recipe.gland_method)})


def write_bundle(
    directory: Path,
    name: str,
    recipe: Recipe,
    reference: ReferenceData,
    detectors: Sequence[Detector],
    self_test_inputs: Sequence[FeatureTable],
    training_data: TrainingData,
) -> None:
    """Write the bundle to `directory`, which must already contain its segmenter files.

    `self_test_inputs` has one small table per classifier: for each detector, voxel then region.
    """
    classifiers = [
        classifier for detector in detectors for classifier in (detector.voxel_classifier, detector.region_classifier)
    ]
    contents = {
        DETECTORS_FILE: [_serialize_classifier(classifier) for classifier in classifiers],
        REFERENCE_FILE: {
            key: value if isinstance(value, np.ndarray) else _serialize_classifier(value)
            for key, value in reference.items()
        },
        SELF_TEST_FILE: [
            (dict(table), classifier.predict(table))
            for classifier, table in zip(classifiers, self_test_inputs, strict=True)
        ],
    }
    for file_name, content in contents.items():
        joblib.dump(content, directory / file_name, compress=3)
    Manifest(
        name=name,
        recipe=recipe.name,
        detectors=[_to_manifest_entry(detector) for detector in detectors],
        data=training_data,
        versions={library: metadata.version(library) for library in _LIBRARIES},
        sha256={
            file_name: compute_checksum(directory / file_name)
            for file_name in (*contents, *list_segmenter_files(recipe))
        },
    ).write(directory)


def _to_manifest_entry(detector: Detector) -> DetectorEntry:
    return DetectorEntry(
        sequences=sorted(detector.sequences),
        voxel_features=list(detector.voxel_classifier.features),
        region_features=list(detector.region_classifier.features),
        threshold=detector.threshold,
        prevalence=detector.prevalence,
    )


def _serialize_classifier(classifier: Classifier) -> dict[str, Any]:
    type_name = next(
        name for name, classifier_type in _CLASSIFIER_TYPES.items() if isinstance(classifier, classifier_type)
    )
    return {"kind": type_name, **asdict(classifier)}


def _deserialize_classifier(state: dict[str, Any]) -> Classifier:
    return _CLASSIFIER_TYPES[state.pop("kind")](**state)
