"""Tests of the default bundle on a real case from its training set, so they do not measure accuracy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.detection.pipeline import detect_lesions
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.case_directory import read_case_directory
from prostate_cad.imaging.scan import MrSequence, Role, SliceGap
from prostate_cad.imaging.volume import Volume, read_volume

CASE_PATH = "cases/ProstateX-0000"


@pytest.fixture(scope="module")
def bundle():
    return Bundle.load()


@pytest.fixture(scope="module")
def complete_scan(real_data_directory):
    return read_case_directory(real_data_directory / CASE_PATH, frozenset(MrSequence) - {MrSequence.KTRANS})


@pytest.fixture(scope="module")
def scan(complete_scan):
    return replace(complete_scan, dce=None, proton_density=None, high_b=None)


@pytest.fixture(scope="module")
def baseline_findings(scan, bundle):
    return detect_lesions(scan, bundle)


def transform_diffusion(scan, transform_volume):
    return replace(
        scan, adc=transform_volume(scan.adc), dwi={b: transform_volume(volume) for b, volume in scan.dwi.items()}
    )


def transform_dwi(scan, transform_volume):
    return replace(transform_diffusion(scan, transform_volume), adc=scan.adc)


def transform_all_images(scan, transform_volume):
    return replace(transform_diffusion(scan, transform_volume), t2=transform_volume(scan.t2))


def assert_same_lesion(findings, baseline_findings, position_mm, tolerance_mm=1.0):
    candidate, baseline_candidate = findings.candidates[0], baseline_findings.candidates[0]
    assert np.linalg.norm(np.subtract(candidate.position_mm, position_mm)) < tolerance_mm
    assert candidate.likelihood == pytest.approx(baseline_candidate.likelihood, abs=0.05)


def test_detect_lesions_ranks_ground_truth_lesion_first(real_data_directory, baseline_findings):
    lesions = read_volume(real_data_directory / CASE_PATH / "lesions.nii.gz")
    lesion_positions_lps = lesions.grid.to_position_lps(np.argwhere(lesions.voxels))
    first_candidate = baseline_findings.candidates[0]
    assert np.linalg.norm(lesion_positions_lps - first_candidate.position_mm, axis=1).min() < 5
    assert (first_candidate.side, first_candidate.zone) == ("right", "peripheral")
    assert baseline_findings.likelihood == first_candidate.likelihood
    assert baseline_findings.maps.candidates.sample_nearest(np.array([first_candidate.position_mm])) == [1]


def test_detect_lesions_reports_opposite_side_for_mirrored_scan(scan, bundle, baseline_findings):
    def mirror_volume(volume):
        axis_signs, grid = np.array([-1, 1, 1]), volume.grid
        grid = replace(grid, origin_lps=grid.origin_lps * axis_signs, steps_lps=grid.steps_lps * axis_signs)
        return Volume(volume.voxels, grid)

    findings = detect_lesions(transform_all_images(scan, mirror_volume), bundle)
    assert_same_lesion(
        findings, baseline_findings, np.multiply(baseline_findings.candidates[0].position_mm, [-1, 1, 1])
    )
    assert findings.candidates[0].side == "left"


def test_detect_lesions_is_invariant_to_axis_order_and_direction(scan, bundle, baseline_findings):
    def reorient_volume(volume):
        voxels = volume.voxels.transpose(0, 2, 1)
        grid = replace(volume.grid, shape=voxels.shape, steps_lps=volume.grid.steps_lps[[0, 2, 1]])
        return Volume(voxels, grid).crop((slice(None, None, -1),) * 2 + (slice(None),))

    findings = detect_lesions(transform_all_images(scan, reorient_volume), bundle)
    assert_same_lesion(findings, baseline_findings, baseline_findings.candidates[0].position_mm, tolerance_mm=0.05)
    assert findings.candidates[0].slice == baseline_findings.candidates[0].slice
    assert (findings.maps.candidates.voxels == reorient_volume(baseline_findings.maps.candidates).voxels).all()


def test_detect_lesions_is_invariant_to_intensity_scale(scan, bundle, baseline_findings):
    dwi = {b: image.with_voxels(image.voxels * 0.01) for b, image in scan.dwi.items()}
    scaled_scan = replace(scan, t2=scan.t2.with_voxels(scan.t2.voxels * 37.0), dwi=dwi)
    assert_same_lesion(
        detect_lesions(scaled_scan, bundle), baseline_findings, baseline_findings.candidates[0].position_mm
    )


def test_detect_lesions_is_invariant_to_resolution(scan, bundle, baseline_findings):
    def upsample_volume(volume):
        return volume.resample(volume.grid.with_spacing(volume.grid.spacing_mm * (1, 0.7, 0.7)))

    findings = detect_lesions(transform_all_images(scan, upsample_volume), bundle)
    assert_same_lesion(findings, baseline_findings, baseline_findings.candidates[0].position_mm)


def test_detect_lesions_reports_t2_position_for_shifted_diffusion(scan, bundle, baseline_findings):
    shifted_scan = transform_diffusion(scan, lambda volume: volume.translate(np.array([5.0, -5.0, 2.0])))
    first_candidate = detect_lesions(shifted_scan, bundle).candidates[0]
    assert np.linalg.norm(np.subtract(first_candidate.position_mm, baseline_findings.candidates[0].position_mm)) < 3


def test_detect_lesions_uses_ktrans_detector_only_with_dce(complete_scan, bundle, baseline_findings):
    findings = detect_lesions(complete_scan, bundle)
    assert findings.methods["sequences"] == "t2, diffusion, ktrans"
    assert findings.candidates[0].ktrans_per_min > 0
    assert baseline_findings.methods["sequences"] == "t2, diffusion"
    assert baseline_findings.candidates[0].ktrans_per_min is None
    assert any("(DCE) series is missing" in warning for warning in baseline_findings.warnings)


def test_detect_lesions_drops_dce_without_enhancement_and_warns(complete_scan, bundle, baseline_findings):
    frames = np.broadcast_to(complete_scan.dce.frames[0], complete_scan.dce.frames.shape)
    findings = detect_lesions(replace(complete_scan, dce=replace(complete_scan.dce, frames=frames)), bundle)
    assert findings.candidates == baseline_findings.candidates
    assert any("DCE" in warning and "trained without" in warning for warning in findings.warnings)


def test_detect_lesions_warns_for_high_b_image_without_b_value(complete_scan, scan, bundle):
    high_b_scan = replace(scan, dwi={}, high_b=complete_scan.high_b)
    findings_with_b_value, findings_without_b_value = (
        detect_lesions(replace(high_b_scan, high_b_value=b), bundle) for b in (1000, None)
    )
    [added_warning] = set(findings_without_b_value.warnings) - set(findings_with_b_value.warnings)
    assert "1400 was assumed" in added_warning


def test_detect_lesions_drops_blank_ktrans_map(scan, bundle, baseline_findings):
    blank_ktrans = scan.adc.with_voxels(np.full(scan.adc.grid.shape, np.nan))
    findings = detect_lesions(replace(scan, ktrans=blank_ktrans), bundle)
    assert findings.candidates == baseline_findings.candidates
    assert any("Ktrans series is blank" in warning for warning in findings.warnings)


def test_detect_lesions_warns_for_partly_blank_proton_density(complete_scan, bundle, baseline_findings):
    proton_density = complete_scan.proton_density
    voxels = proton_density.voxels.copy()
    voxels[round(proton_density.grid.to_index_zyx(np.array(baseline_findings.gland.position_mm))[0])] = 0
    findings = detect_lesions(replace(complete_scan, proton_density=proton_density.with_voxels(voxels)), bundle)
    assert any("proton-density series is blank in" in warning for warning in findings.warnings)


def test_detect_lesions_rejects_segmentation_that_mismatches_network(scan, bundle, baseline_findings):
    shifted_zones = baseline_findings.maps.zones.with_voxels(np.roll(baseline_findings.maps.zones.voxels, 80, axis=2))
    misaligned_bundle = replace(
        bundle,
        recipe=replace(bundle.recipe, gland_method="atlas"),
        segmenter=SimpleNamespace(segment=lambda t2: shifted_zones),
    )
    with pytest.raises(NotAnalysableError, match="segmentation does not match the gland network's"):
        detect_lesions(scan, misaligned_bundle)


def create_noise_volume(volume):
    return volume.with_voxels(np.random.default_rng(0).uniform(600, 2000, volume.grid.shape))


def create_smooth_noise_volume(volume):
    """Return noise with the in-plane correlation that a scanner's interpolation introduces."""
    return volume.with_voxels(ndimage.gaussian_filter(create_noise_volume(volume).voxels, (0, 1, 1)))


def add_slice_gap(role, scan, position_lps):
    return replace(scan, gaps=(SliceGap(role, np.array(position_lps), scan.t2.grid.axes_lps[0], 3.0),))


@pytest.mark.parametrize(
    ("corrupt_scan", "reason"),
    [
        (lambda scan: replace(scan, adc=None, dwi={}), "diffusion series is missing"),
        (lambda scan: replace(scan, dwi={}), "diffusion series is missing"),
        (lambda scan: replace(scan, adc=scan.adc.with_voxels(scan.adc.voxels / 1e3)), "median ADC"),
        (lambda scan: transform_diffusion(scan, create_noise_volume), "only noise"),
        (lambda scan: transform_diffusion(scan, create_smooth_noise_volume), "only noise"),
        (lambda scan: transform_diffusion(scan, lambda volume: volume.with_voxels(volume.voxels * 0)), "no signal"),
        (lambda scan: transform_diffusion(scan, lambda volume: volume.crop(np.s_[:7, :, :])), "misses"),
        (
            lambda scan: transform_diffusion(scan, lambda volume: volume.translate(np.array([25.0, 0, 0]))),
            "does not match the T2. It is offset by",
        ),
        (lambda scan: transform_dwi(scan, lambda volume: volume.translate(np.array([25.0, 0, 0]))), "its ADC"),
        (lambda scan: transform_dwi(scan, lambda volume: volume.translate(np.array([0, 10.0, 0]))), "its ADC"),
        (lambda scan: replace(scan, dwi={1400: scan.dwi[50]}), "not bright where the ADC is low"),
        (lambda scan: replace(scan, dwi={1400: scan.adc}), "not bright where the ADC is low"),
        (lambda scan: replace(scan, dwi={1400: create_smooth_noise_volume(scan.adc)}), "not bright where"),
        (lambda scan: replace(scan, t2=create_noise_volume(scan.t2)), "prostate"),
    ],
)
def test_detect_lesions_rejects_defective_scan(scan, bundle, corrupt_scan, reason):
    with pytest.raises(NotAnalysableError, match=reason):
        detect_lesions(corrupt_scan(scan), bundle)


@pytest.mark.parametrize("role", [Role.T2, Role.ADC])
def test_detect_lesions_rejects_slice_gap_only_inside_gland(scan, bundle, baseline_findings, role):
    with pytest.raises(NotAnalysableError, match="missing within the gland"):
        detect_lesions(add_slice_gap(role, scan, baseline_findings.gland.position_mm), bundle)
    findings = detect_lesions(
        add_slice_gap(role, scan, np.add(baseline_findings.gland.position_mm, (0, 0, 60))), bundle
    )
    assert any("away from the gland" in warning for warning in findings.warnings)
