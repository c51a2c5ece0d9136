"""Copies of the synthetic study with distinct UIDs, created cheaply by byte replacement."""

from functools import cache
from itertools import count

from prostate_cad.dicom.synthetic.study import SyntheticOptions, generate_study
from tests.support.images import PATIENT_ID, PATIENT_NAME, create_zip, encode_dataset

T2_SERIES, DWI_SERIES, ADC_SERIES = 1, 2, 3
_FIRST_UID_NUMBER = 10**9
_study_counter = count(1)


def _format_uid_root(study_number):
    return f"2.25.{_FIRST_UID_NUMBER + study_number}"


@cache
def _build_template_files():
    files = {}
    options = SyntheticOptions(patient_id=PATIENT_ID, patient_name=PATIENT_NAME)
    for dataset in generate_study(options):
        series_number, uid_suffix = dataset.SeriesNumber, f"{dataset.SeriesNumber}.{dataset.InstanceNumber}"
        dataset.StudyInstanceUID = f"{_format_uid_root(0)}.0"
        dataset.SeriesInstanceUID = f"{_format_uid_root(0)}.{series_number}"
        dataset.SOPInstanceUID = f"{_format_uid_root(0)}.{uid_suffix}"
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        files[uid_suffix] = encode_dataset(dataset)
    return files


class NumberedStudy:
    def __init__(self):
        self.uid_root = _format_uid_root(next(_study_counter))
        self.uid = self.get_series_uid(0)

    def get_series_uid(self, series_number):
        return f"{self.uid_root}.{series_number}"

    def get_files(self, *series_numbers):
        """Return file contents by SOP Instance UID, for `series_numbers` or by default all series."""
        return {
            f"{self.uid_root}.{uid_suffix}": content.replace(_format_uid_root(0).encode(), self.uid_root.encode())
            for uid_suffix, content in _build_template_files().items()
            if not series_numbers or int(uid_suffix[0]) in series_numbers
        }

    def to_zip(self, *series_numbers):
        return create_zip(self.get_files(*series_numbers))

    def write(self, directory):
        """Write the files, named by SOP Instance UID, and return their paths."""
        directory.mkdir(parents=True, exist_ok=True)
        files = self.get_files()
        for uid, content in files.items():
            (directory / uid).write_bytes(content)
        return [directory / uid for uid in files]
