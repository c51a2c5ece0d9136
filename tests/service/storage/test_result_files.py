import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pydicom import dcmread

from prostate_cad.destinations import ObjectKind
from prostate_cad.dicom.export.objects import write_objects
from prostate_cad.service.storage.result_files import ResultFiles
from tests.support.results import ORIENTATIONS, create_fake_result, create_t2_series


@pytest.fixture
def fake_result(tmp_path):
    return create_fake_result(tmp_path / "source", create_t2_series(ORIENTATIONS["transposed"]))


def save_result(directory, fake_result, predecessor=None):
    result_files = ResultFiles(directory)
    result_files.save(fake_result.result, fake_result.maps, fake_result.selection, predecessor)
    return result_files


def test_deferred_objects_match_direct_export_after_crash_without_source_images(tmp_path, fake_result):
    write_objects(fake_result.result, fake_result.maps, fake_result.selection, tmp_path / "direct")
    result_files = save_result(tmp_path / "1", fake_result)
    shutil.rmtree(tmp_path / "source")
    (result_files.directory / "partial").mkdir()
    (result_files.directory / "partial" / "sc-0099.dcm").write_bytes(b"truncated")
    with ThreadPoolExecutor() as pool:
        paths = [path for object_paths in pool.map(result_files.get_paths, ObjectKind) for path in object_paths]
    assert sorted(path.name for path in paths) == sorted(path.name for path in (tmp_path / "direct").iterdir())
    for path in paths:
        assert path.read_bytes() == (tmp_path / "direct" / path.name).read_bytes(), path.name


def test_read_maps_preserves_labels_likelihood_and_geometry_without_candidates(tmp_path):
    fake_result = create_fake_result(tmp_path / "source", create_t2_series(), ())
    maps = save_result(tmp_path / "1", fake_result).read_maps()
    for name in ("zones", "candidates", "likelihood"):
        loaded_volume, original_volume = getattr(maps, name), getattr(fake_result.maps, name)
        assert np.array_equal(loaded_volume.voxels, original_volume.voxels)
        assert np.array_equal(
            loaded_volume.grid.to_position_lps([1, 2, 3]), original_volume.grid.to_position_lps([1, 2, 3])
        )
    assert maps.high_b is None


def test_report_references_predecessor(tmp_path, fake_result):
    first_files = save_result(tmp_path / "1", fake_result)
    second_files = save_result(
        tmp_path / "2", create_fake_result(tmp_path / "source", create_t2_series(), version=2), first_files
    )
    first_report, second_report = (
        dcmread(result_files.get_paths(ObjectKind.SR)[0]) for result_files in (first_files, second_files)
    )
    assert "PredecessorDocumentsSequence" not in first_report
    (series,) = second_report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert series.SeriesInstanceUID == first_report.SeriesInstanceUID != second_report.SeriesInstanceUID
    assert series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == first_report.SOPInstanceUID


def test_save_succeeds_when_predecessor_is_missing(tmp_path, fake_result):
    result_files = save_result(tmp_path / "2", fake_result, ResultFiles(tmp_path / "missing"))
    assert "PredecessorDocumentsSequence" not in dcmread(result_files.get_paths(ObjectKind.SR)[0])
