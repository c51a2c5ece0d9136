import json
import shutil
import zlib

import joblib
import pytest

from prostate_cad.detection.model.bundle import Bundle, get_default_bundle_directory
from prostate_cad.detection.model.manifest import Manifest, compute_checksum
from prostate_cad.errors import InvalidBundleError


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(get_default_bundle_directory(), tmp_path / "bundle")


def test_default_bundle_is_smaller_than_25_mb():
    assert sum(path.stat().st_size for path in get_default_bundle_directory().iterdir()) < 25e6


def test_default_bundle_pickles_no_project_or_sklearn_classes():
    paths = list(get_default_bundle_directory().glob("*.joblib"))
    assert len(paths) == 3
    for path in paths:
        pickle_bytes = zlib.decompress(path.read_bytes())
        assert b"numpy" in pickle_bytes
        assert b"sklearn" not in pickle_bytes
        assert b"prostate_cad" not in pickle_bytes


def test_bundle_load_rejects_checksum_mismatch(bundle_directory):
    with (bundle_directory / "detectors.joblib").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InvalidBundleError, match=r"detectors\.joblib does not match its checksum"):
        Bundle.load(bundle_directory)


def test_bundle_load_rejects_missing_file(bundle_directory):
    (bundle_directory / "reference.joblib").unlink()
    with pytest.raises(InvalidBundleError, match=r"reference\.joblib"):
        Bundle.load(bundle_directory)


def test_bundle_load_rejects_later_format_version(bundle_directory):
    manifest_path = bundle_directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format": 2}))
    with pytest.raises(InvalidBundleError, match="later version"):
        Bundle.load(bundle_directory)


def test_bundle_load_rejects_classifier_that_fails_self_test(bundle_directory):
    manifest, path = Manifest.read(bundle_directory), bundle_directory / "detectors.joblib"
    classifiers = joblib.load(path)
    classifiers[1]["intercept"] += 0.1
    joblib.dump(classifiers, path)
    manifest.sha256[path.name] = compute_checksum(path)
    manifest.write(bundle_directory)
    with pytest.raises(InvalidBundleError, match="failed its self-test"):
        Bundle.load(bundle_directory)


def test_bundle_version_changes_with_threshold(bundle_directory):
    manifest = Manifest.read(bundle_directory)
    manifest.detectors[0].threshold += 0.1
    manifest.write(bundle_directory)
    assert Bundle.load(bundle_directory).version != Bundle.load().version
