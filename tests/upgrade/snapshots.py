"""Snapshots of public outputs, taken in the same way from the release and from the current code."""

import hashlib
import json
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import SimpleITK as sitk
from PIL import Image
from pydicom import dcmread
from pydicom.uid import SecondaryCaptureImageStorage

ARCHIVE_PATH = Path(__file__).with_name("release-0.1.0.tar.xz")
SQLITE_FILE_NAME = "prostate-cad.sqlite"
RECIPES = ("default", "litjens", "viswanath")
VERSIONS = (1, 2)

_THUMBNAIL_SIZE = (16, 16)
_IDENTITY_KEYWORDS = (
    "StudyInstanceUID",
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "StudyDescription",
    "ReferringPhysicianName",
)


def fetch_response(service, path, **parameters):
    return service.http.get(path, params=parameters).raise_for_status()


def fetch_json(service, path, **parameters):
    return fetch_response(service, path, **parameters).json()


def fetch_version_snapshot(service, study_uid, version):
    """Return one result version as JSON, text, DICOM objects and viewer images."""
    result_path = f"/studies/{study_uid}/result"
    viewer_url = f"{service.url}/studies/{study_uid}/versions/{version}"
    stack = fetch_json(service, f"{viewer_url}/slices")
    slice_url = f"{viewer_url}/slices/{stack['mid_gland']}"
    zip_content = fetch_response(service, f"{result_path}/zip", version=version).content
    with ZipFile(BytesIO(zip_content)) as archive:
        dicom_files = [archive.read(name) for name in archive.namelist() if name.endswith(".dcm")]
    datasets = [dcmread(BytesIO(content)) for content in dicom_files]
    return {
        "result": fetch_json(service, result_path, version=version),
        "text": fetch_response(service, f"{result_path}/text", version=version).text,
        "objects": {dataset.SOPInstanceUID: summarize_dataset(dataset) for dataset in datasets},
        "file_digests": sorted(hashlib.sha256(content).hexdigest() for content in dicom_files),
        "stack": stack,
        "thumbnails": {role: fetch_thumbnail(service, f"{slice_url}/{role}") for role in stack["roles"]},
    }


def fetch_thumbnail(service, url):
    """Return the image at `url` as a flat list of 16 x 16 grey levels."""
    image = Image.open(BytesIO(fetch_response(service, url).content))
    return np.ravel(image.convert("L").resize(_THUMBNAIL_SIZE)).tolist()


def get_identity(dataset):
    return {keyword: str(dataset.get(keyword, "")) for keyword in _IDENTITY_KEYWORDS}


def summarize_dataset(dataset):
    """Return the identity, UIDs and pixel digest. Captures get no digest: their pixels vary with the font library."""
    summary = get_identity(dataset) | {
        keyword: str(dataset.get(keyword, ""))
        for keyword in ("SOPClassUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    if "PixelData" in dataset and dataset.SOPClassUID != SecondaryCaptureImageStorage:
        summary["pixel_digest"] = hashlib.sha256(dataset.pixel_array.tobytes()).hexdigest()
    return summary


def read_prediction(output_directory):
    """Return the result that `detect` wrote, and the sum of its voxel likelihoods."""
    likelihood_image = sitk.ReadImage(output_directory / "likelihood.nii.gz")
    return {
        "result": json.loads((output_directory / "result.json").read_text()),
        "likelihood_sum": float(sitk.GetArrayViewFromImage(likelihood_image).sum(dtype=float)),
    }
