import numpy as np
import pytest

from prostate_cad.detection.segmentation.mantra import Mantra, box
from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.errors import UserError
from prostate_cad.training.segmentation.mantra import fit_mantra
from tests.support.glands import create_synthetic_example


@pytest.fixture(autouse=True)
def small_lattice(monkeypatch):
    """Reduce the lattice, because the regression cost is cubic in its size."""
    monkeypatch.setattr(box, "SAMPLE_OFFSETS", box.SAMPLE_OFFSETS[::11])


def test_fit_mantra_segments_new_gland_and_holds_out_fold_patients(tmp_path):
    examples = [create_synthetic_example(seed) for seed in range(3)]
    fit_mantra(examples).save(tmp_path / Mantra.FILE_NAME)
    mantra, test_example = Mantra.load(tmp_path / Mantra.FILE_NAME), create_synthetic_example(9)
    assert compute_dice(mantra.segment(test_example.t2).voxels > 0, test_example.zones.voxels > 0) > 0.85

    replacement_example = create_synthetic_example(8)
    replacement_example.patient = examples[0].patient
    fit_mantra([replacement_example, *examples[1:]]).save(tmp_path / "modified.npz")
    modified_mantra = Mantra.load(tmp_path / "modified.npz")
    assert not np.array_equal(modified_mantra.models[0].texture.means, mantra.models[0].texture.means)
    (original_model,), (modified_model,) = (
        model.exclude_patient(examples[0].patient).models for model in (mantra, modified_mantra)
    )
    for component in ("box_finder", "shape", "texture"):
        np.testing.assert_equal(vars(getattr(original_model, component)), vars(getattr(modified_model, component)))


def test_fit_mantra_rejects_two_patients():
    with pytest.raises(UserError, match="at least 3 patients"):
        fit_mantra([create_synthetic_example(0), create_synthetic_example(1)])
