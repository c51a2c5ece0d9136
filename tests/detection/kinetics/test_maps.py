from dataclasses import replace

import numpy as np
import pytest

from prostate_cad.detection.kinetics.bolus import UnusableDceError
from prostate_cad.detection.kinetics.maps import fit_kinetics
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import DceSeries, MrSequence, Role, SequenceTiming
from tests.support.dce import FAT_VOXEL, PERIPHERAL_VOXEL, TIMES_S, TRANSITION_VOXEL, TUMOUR_VOXEL, create_dce_scan


def fit_uncropped_series(scan, zones):
    return fit_kinetics(scan, zones, margin_mm=None)


@pytest.mark.parametrize("interval_s", [3.5, 7.0])
def test_fit_kinetics_recovers_parameters_with_reference_tissue_aif(interval_s):
    kinetics = fit_uncropped_series(*create_dce_scan(np.arange(0, 180, interval_s)))
    assert kinetics.methods["input_function"] == "reference tissue"
    for voxel, ktrans, ve in [(TRANSITION_VOXEL, 0.2, 0.3), (TUMOUR_VOXEL, 0.5, 0.25)]:
        assert kinetics.ktrans_per_min.voxels[voxel] == pytest.approx(ktrans, rel=0.1)
        assert kinetics.kep_per_min.voxels[voxel] == pytest.approx(ktrans / ve, rel=0.15)
        assert kinetics.ve.voxels[voxel] == pytest.approx(ve, abs=0.03)


def test_fit_kinetics_returns_lower_tau_and_late_wash_for_tumour():
    kinetics = fit_uncropped_series(*create_dce_scan())
    for parameter_map in (kinetics.tau_s, kinetics.late_wash_per_min):
        assert parameter_map.voxels[TUMOUR_VOXEL] < parameter_map.voxels[PERIPHERAL_VOXEL]


def test_fit_kinetics_returns_zero_for_non_enhancing_tissue():
    kinetics = fit_uncropped_series(*create_dce_scan())
    for parameter_map in (kinetics.ktrans_per_min, kinetics.kep_per_min, kinetics.late_wash_per_min):
        assert parameter_map.voxels[FAT_VOXEL] == 0


def test_fit_kinetics_corrects_short_t1_with_proton_density():
    scan, zones = create_dce_scan(tumour_t1_s=0.8)
    measured_t1_kinetics, assumed_t1_kinetics = (
        fit_uncropped_series(scan, zones),
        fit_uncropped_series(replace(scan, proton_density=None), zones),
    )
    assert measured_t1_kinetics.methods["concentration"] == "signal equation, T1 from proton density"
    assert measured_t1_kinetics.ktrans_per_min.voxels[TUMOUR_VOXEL] == pytest.approx(0.5, rel=0.1)
    assert assumed_t1_kinetics.methods["concentration"] == "signal equation, assumed T1"
    assert assumed_t1_kinetics.ktrans_per_min.voxels[TUMOUR_VOXEL] < 0.3


@pytest.mark.parametrize("has_proton_density", [True, False])
@pytest.mark.parametrize("dce_timings", [{}, {Role.DCE: SequenceTiming(36.0, 1.5, 15.0)}])
def test_fit_kinetics_uses_linear_conversion_for_missing_or_invalid_tr(dce_timings, has_proton_density):
    scan, zones = create_dce_scan()
    timings = {Role.PROTON_DENSITY: scan.timings[Role.PROTON_DENSITY], **dce_timings}
    proton_density = scan.proton_density if has_proton_density else None
    kinetics = fit_uncropped_series(replace(scan, timings=timings, proton_density=proton_density), zones)
    assert kinetics.methods["concentration"].startswith("linear")
    assert kinetics.ktrans_per_min.voxels[TRANSITION_VOXEL] == pytest.approx(0.2, rel=0.15)


def test_fit_kinetics_uses_population_aif_without_peripheral_zone():
    scan, zones = create_dce_scan()
    kinetics = fit_uncropped_series(scan, zones.with_voxels(np.where(zones.voxels, 2, 0).astype(np.uint8)))
    assert kinetics.methods["input_function"] == "population (Parker)"
    ktrans = kinetics.ktrans_per_min.voxels
    assert ktrans[TUMOUR_VOXEL] > ktrans[TRANSITION_VOXEL] > ktrans[PERIPHERAL_VOXEL] > 0


def test_fit_kinetics_uses_population_aif_if_reference_tissue_has_no_bolus():
    scan, zones = create_dce_scan()
    frames = scan.dce.frames.copy()
    linear_enhancement = 1 + np.maximum(TIMES_S - 30, 0) / 100
    frames[:, zones.voxels == 1] = frames[0, *PERIPHERAL_VOXEL] * linear_enhancement[:, None]
    kinetics = fit_uncropped_series(replace(scan, dce=replace(scan.dce, frames=frames)), zones)
    assert kinetics.methods["input_function"] == "population (Parker)"


def test_fit_kinetics_preserves_values_and_positions_when_cropping():
    scan, zones = create_dce_scan()
    cropped_ktrans = fit_kinetics(scan, zones, margin_mm=3).ktrans_per_min
    assert cropped_ktrans.grid.shape == (6, 28, 28)
    index = np.rint(cropped_ktrans.grid.to_index_zyx(zones.grid.to_position_lps(TUMOUR_VOXEL))).astype(int)
    assert cropped_ktrans.voxels[*index] == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize(
    ("times_s", "reason"),
    [
        (np.arange(4) * 25.0, "only 4 frames"),
        (np.arange(7) * 95.0, "95 s apart"),
        (np.arange(20) * 3.5, r"ends 3\d s after"),
    ],
)
def test_fit_kinetics_rejects_slow_or_short_series(times_s, reason):
    with pytest.raises(UnusableDceError, match=reason):
        fit_kinetics(*create_dce_scan(times_s))


def test_fit_kinetics_rejects_series_covering_half_of_gland():
    scan, zones = create_dce_scan()
    cropped_dce = DceSeries(scan.dce.frames[:, :3], scan.dce.grid.crop(np.s_[:3, :, :]), TIMES_S)
    with pytest.raises(NotAnalysableError, match="DCE series misses 50%"):
        fit_kinetics(replace(scan, dce=cropped_dce), zones)


def test_fit_kinetics_raises_unusable_reason_for_missing_dce():
    scan, zones = create_dce_scan()
    with pytest.raises(UnusableDceError, match="Phase 3 is incomplete"):
        fit_kinetics(replace(scan, dce=None, unusable_reasons={MrSequence.DCE: "Phase 3 is incomplete."}), zones)
