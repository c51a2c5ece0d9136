"""Minimal MR images, for tests that do not depend on the image content."""

import zipfile
from io import BytesIO
from itertools import count

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

PATIENT_NAME, PATIENT_ID, ACCESSION_NUMBER = "Quillfeather^Barnaby", "PID-730519", "ACC-884213"
_uid_counter = count(10**9)


def create_uid():
    """Return a UID of the maximum length, whose first 48 characters are unique."""
    return f"{uid.PYDICOM_ROOT_UID}{next(_uid_counter)}".ljust(64, "7")


def create_image(study_uid, instance_number=1, series_number=1, pixel_value=0, matrix_size=4, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    uid_root = study_uid[:48].rstrip(".")
    default_attributes = {
        "SOPClassUID": uid.MRImageStorage,
        "SOPInstanceUID": f"{uid_root}.{series_number}.{instance_number}",
        "StudyInstanceUID": study_uid,
        "SeriesInstanceUID": f"{uid_root}.{series_number}",
        "SeriesNumber": series_number,
        "Modality": "MR",
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_ID,
        "AccessionNumber": ACCESSION_NUMBER,
        "StudyDate": "20240131",
        "Rows": matrix_size,
        "Columns": matrix_size,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "PixelData": bytes([pixel_value, 0]) * matrix_size**2,
    }
    dataset.update(default_attributes | attributes)
    return dataset


def encode_dataset(dataset, transfer_syntax=None):
    if transfer_syntax:
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
    file = BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def create_image_bytes(study_uid, instance_number=1, **options):
    return encode_dataset(create_image(study_uid, instance_number, **options))


def create_zip(contents_by_name):
    """Return a deterministic zip archive, with fixed timestamps."""
    file = BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in contents_by_name.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return file.getvalue()
