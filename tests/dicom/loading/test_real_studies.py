"""Unmodified complete studies and vendor samples, compared with ITK's reader."""

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from prostate_cad.dicom.loading.adc import infer_unit_factor
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.loading.scan import read_scan
from prostate_cad.dicom.loading.volumes import get_rescale, get_value_mapping, read_voxels
from prostate_cad.dicom.selection.classification import ImageCategory
from prostate_cad.dicom.selection.geometry import SliceSet
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.dicom.selection.stacks import split_series
from prostate_cad.imaging.scan import MrSequence, Role, SequenceTiming
from prostate_cad.imaging.volume import Volume


def read_instances(directory):
    with open_study(directory) as study_index:
        return study_index.instances


def read_with_itk(paths):
    paths = [str(path) for path in paths]
    return Volume.from_itk(sitk.ReadImage(paths if len(paths) > 1 else paths[0])).to_canonical()


def assert_same_volume(volume, expected_volume):
    volume = volume.to_canonical()
    assert volume.grid.origin_lps == pytest.approx(expected_volume.grid.origin_lps, abs=0.01)
    assert volume.grid.steps_lps == pytest.approx(expected_volume.grid.steps_lps, abs=0.001)
    assert np.allclose(volume.voxels, expected_volume.voxels, atol=0.01)


def test_read_scan_matches_itk_for_complete_study_with_two_t2_series(unpack_archive):
    instances = read_instances(unpack_archive("dicom/ProstateX-0001"))
    instances_by_series = {instance.header.series_instance_uid: instance for instance in instances}

    selection = select_series(instances)
    scan = read_scan(selection)

    series_numbers = {
        role: instances_by_series[uid].header.series_number for role, uid in selection.series_uids.items()
    }
    assert series_numbers == {Role.T2: 10, Role.DWI: 7, Role.ADC: 8, Role.PROTON_DENSITY: 11, Role.DCE: 12}
    volumes = {Role.T2: scan.t2, Role.ADC: scan.adc, Role.DCE: scan.dce.get_frame(0)}
    for role, volume in volumes.items():
        directory = str(instances_by_series[selection.series_uids[role]].path.parent)
        assert_same_volume(volume, read_with_itk(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory)))
    assert list(scan.dwi) == [50, 400, 800]
    assert len(scan.dce.times_s) == 45
    assert scan.dce.times_s[1] == pytest.approx(3.385)
    assert scan.timings[Role.DCE] == SequenceTiming(tr_ms=36, te_ms=1.41, flip_deg=14)
    assert (scan.field_strength_t, scan.gaps, scan.unusable_reasons) == (3, (), {})


@pytest.mark.parametrize(
    ("sample_name", "max_b_value", "shape"),
    [
        ("canon-dwi", 1500, (40, 80, 80)),
        ("philips-dwi", 2000, (82, 128, 128)),
        ("siemens-xa-enhanced-dwi", 2500, (39, 72, 72)),
        ("ge-dwi", 1000, (2, 256, 256)),
    ],
)
def test_select_series_returns_b_values_and_geometry_for_each_vendor(unpack_archive, sample_name, max_b_value, shape):
    selection = select_series(read_instances(next(unpack_archive("vendors").rglob(sample_name))))

    slice_sets = selection.diffusion.acquired_dwi.slice_sets
    assert (min(slice_sets), max(slice_sets)) == (0, max_b_value)
    assert MrSequence.T2 in selection.unusable_reasons
    slice_set = slice_sets[max_b_value]
    assert (slice_set.geometry.grid.shape, slice_set.missing_indices) == (shape, [])
    single_direction_set = SliceSet(slice_set.geometry, [images[:1] for images in slice_set.slices])
    voxels = read_voxels(Role.DWI, [single_direction_set], get_rescale)[0]
    paths = dict.fromkeys(source.instance.path for source in single_direction_set.sources)
    assert_same_volume(Volume(voxels, slice_set.geometry.grid), read_with_itk(paths))


def test_infer_unit_factor_returns_1_for_ge_adc_with_wrong_unit_in_description(unpack_archive):
    instances = read_instances(next(unpack_archive("vendors").rglob("ge-prostate-adc")))

    (stack,) = split_series(instances)

    assert "mm?/s" in stack.header.series_description
    assert stack.category is ImageCategory.ADC
    assert get_value_mapping(stack.sources[0].frame.scaling) == (1, 0)
    assert infer_unit_factor(np.stack([dcmread(instance.path).pixel_array for instance in instances])) == 1
