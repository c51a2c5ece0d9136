"""The detection pipeline, from a scan to its findings. The bundle's recipe implements the stages."""

from dataclasses import replace

from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.detection.postprocessing import build_findings
from prostate_cad.detection.preprocessing import get_no_variant_reason, get_unusable_reason, preprocess_scan
from prostate_cad.detection.recipes.recipe import Detector, propose_regions, score_regions
from prostate_cad.detection.segmentation.registry import NETWORK_METHOD
from prostate_cad.detection.segmentation.validation import check_anatomy, check_gland_overlap
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import Scan
from prostate_cad.imaging.volume import Volume
from prostate_cad.results.findings import Findings
from prostate_cad.timing import StageTimer


def detect_lesions(scan: Scan, bundle: Bundle, timer: StageTimer | None = None) -> Findings:
    """Run the pipeline on `scan`. Raise `NotAnalysableError` if it fails a quality check."""
    timer = timer or StageTimer()
    recipe = bundle.recipe
    if reason := get_no_variant_reason(scan, [detector.sequences for detector in bundle.detectors]):
        raise NotAnalysableError(reason)
    with timer("Gland"):
        canonical_scan, zones = segment_gland(scan, bundle)
    preprocessed = preprocess_scan(canonical_scan, zones, recipe.input_sequences, recipe.should_correct_motion, timer)
    detector = select_detector(preprocessed.scan, bundle)
    with timer("Voxel features"):
        features = recipe.compute_voxel_features(preprocessed, detector.sequences, bundle.reference)
    with timer("Voxel classifier"):
        likelihood = features.predict_likelihood(detector.voxel_classifier)
    with timer("Regions"):
        regions, region_features = propose_regions(recipe, features, likelihood)
        scores = score_regions(detector.region_classifier, region_features).tolist()
    with timer("Measurements"):
        return build_findings(scan.t2, preprocessed, recipe, detector, likelihood, regions, scores)


def segment_gland(scan: Scan, bundle: Bundle) -> tuple[Scan, Volume]:
    """Return `scan` with a canonical T2 and any anatomy warnings, and the zone labels on that T2."""
    t2 = scan.t2.to_canonical()
    segmentation = bundle.network.predict_gland(t2)
    warnings = (*scan.warnings, *check_anatomy(segmentation, t2))
    zones = segmentation.zones
    if bundle.recipe.gland_method != NETWORK_METHOD:
        zones = bundle.segmenter.segment(t2)
        check_gland_overlap(zones, segmentation, bundle.recipe.gland_method)
    return replace(scan, t2=t2, warnings=warnings), zones


def select_detector(scan: Scan, bundle: Bundle) -> Detector:
    """Return the first detector whose sequences are all usable. Missing sequences are never imputed."""
    for detector in bundle.detectors:
        if detector.sequences <= scan.sequences:
            return detector
    raise NotAnalysableError(get_unusable_reason(scan, bundle.detectors[-1].sequences))
