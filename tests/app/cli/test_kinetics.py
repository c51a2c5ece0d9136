import json
import sys

import numpy as np
import pytest
from scipy.stats import spearmanr

from app.cli.main import main
from prostate_cad.imaging.volume import read_volume
from tests.support.labelled_cases import write_cases


def run_kinetics(monkeypatch, study_path, output_directory):
    monkeypatch.setattr(sys, "argv", ["prostate-cad", "kinetics", str(study_path), "--out", str(output_directory)])
    with pytest.raises(SystemExit) as exc_info:
        main()
    return exc_info.value.code


def test_kinetics_writes_five_maps_with_ktrans_correlated_to_published_map(
    real_data_directory, unpack_archive, tmp_path, monkeypatch
):
    assert run_kinetics(monkeypatch, unpack_archive("dicom/ProstateX-0015"), tmp_path) == 0
    map_names = ("ktrans", "kep", "ve", "tau", "late_wash")
    maps = [read_volume(tmp_path / f"{name}.nii.gz") for name in map_names]
    assert np.isfinite([volume.voxels for volume in maps]).all()
    metadata = json.loads((tmp_path / "kinetics.json").read_text())
    assert metadata["methods"]["input_function"] == "reference tissue"

    case_directory, ktrans = real_data_directory / "cases" / "ProstateX-0015", maps[0]
    gland_mask = read_volume(case_directory / "zones.nii.gz").resample(ktrans.grid, nearest=True).voxels > 0
    published_ktrans = read_volume(case_directory / "ktrans.nii.gz").resample(ktrans.grid)
    assert spearmanr(ktrans.voxels[gland_mask], published_ktrans.voxels[gland_mask]).statistic > 0.85


def test_kinetics_rejects_case_directory_as_output(tmp_path, monkeypatch, capsys):
    write_cases(tmp_path, "case")
    assert run_kinetics(monkeypatch, tmp_path / "case", tmp_path / "case") == 2
    assert "must not be the case directory" in capsys.readouterr().err


def test_kinetics_exits_2_for_study_without_dce(real_data_directory, tmp_path, monkeypatch, capsys):
    assert run_kinetics(monkeypatch, real_data_directory / "cases" / "ProstateX-0017", tmp_path / "out") == 2
    assert "no DCE series" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
