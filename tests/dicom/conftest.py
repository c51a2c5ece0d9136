import pytest

from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from tests.support.rewriting.study import StudyTemplate


@pytest.fixture(scope="session")
def synthetic_template():
    return StudyTemplate.from_synthetic()


@pytest.fixture(scope="session")
def real_template(unpack_archive):
    return StudyTemplate.from_directory(next(unpack_archive("dicom/ProstateX-0015").rglob("*t2tsetra*")).parent)


@pytest.fixture(scope="session", params=["synthetic_template", "real_template"])
def study_template(request):
    return request.getfixturevalue(request.param).crop_slices()


@pytest.fixture(scope="session")
def small_template(synthetic_template):
    return synthetic_template.crop_slices()


@pytest.fixture
def study(small_template):
    """A study with ten slices: T2 (series 1), DWI at b 50 and 800 (series 2) and ADC (series 3)."""
    return small_template.create_study()


@pytest.fixture
def dce_study(small_template):
    """`study` plus proton density (series 4) and six DCE phases 7 s apart (series 5)."""
    return small_template.create_study(with_dce=True)


@pytest.fixture
def run_selection(tmp_path_factory):
    def select_study_series(study, **options):
        with open_study(study.write(tmp_path_factory.mktemp("study"))) as study_index:
            return select_series(study_index.instances, **options)

    return select_study_series
