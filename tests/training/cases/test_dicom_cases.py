import shutil

import numpy as np
import pytest

from prostate_cad.dicom.synthetic.study import write_study
from prostate_cad.errors import UnreadableFileError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training.cases import find_cases
from tests.support.labelled_cases import write_image


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache" / "studies"


def test_read_scan_returns_same_study_for_directory_zip_and_tar(tmp_path, cache_directory):
    site_directory = tmp_path / "site"
    study_directory = site_directory / "dicom" / "directory"
    write_study(study_directory / "nested")
    shutil.make_archive(site_directory / "dicom" / "tar", "tar", study_directory)
    shutil.make_archive(site_directory / "dicom" / "zip", "zip", study_directory)
    shutil.copytree(study_directory, site_directory / "cases" / "inside")
    for name in ("directory", "inside", "tar", "zip"):
        write_image(site_directory / "cases" / name / "lesions.nii.gz")
        write_image(site_directory / "cases" / name / "ktrans.nii.gz")

    cases = find_cases(site_directory)
    assert [case.significant for case in cases] == [True] * 4
    scans = [case.read_scan() for case in cases]
    for scan in scans:
        assert scan.sequences == {MrSequence.T2, MrSequence.DIFFUSION, MrSequence.KTRANS}
        assert np.array_equal(scan.t2.voxels, scans[0].t2.voxels)

    (extracted_directory,) = cache_directory.glob("*/")
    (extracted_directory / "marker").touch()
    assert cases[2].t2.grid.shape == scans[0].t2.grid.shape
    assert (extracted_directory / "marker").exists()


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("corruption", ["truncated", "overwritten"])
def test_read_scan_names_archive_and_caches_nothing_for_corrupt_tar(
    tmp_path, cache_directory, archive_format, corruption
):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "1.dcm").write_bytes(np.random.default_rng(0).bytes(50_000))
    archive = tmp_path / shutil.make_archive(tmp_path / "site" / "a", archive_format, tmp_path / "study")
    archive_bytes = archive.read_bytes()
    archive.write_bytes(
        archive_bytes[:30_000] if corruption == "truncated" else archive_bytes[:40] + archive_bytes[:39:-1]
    )
    with pytest.raises(UnreadableFileError, match=r"a\.tar.* cannot be extracted. It is corrupt"):
        find_cases(tmp_path / "site")[0].read_scan()
    assert not list(cache_directory.glob("*/"))
