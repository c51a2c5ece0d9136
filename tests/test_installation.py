"""Tests of an installed package, outside the source tree."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from prostate_cad.dicom.synthetic.study import DEFAULT_OPTIONS, write_study
from tests.support.programs import find_program
from tests.support.service import Service

PROJECT_ROOT = Path(__file__).parents[1]


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def build_wheel(directory):
    run_pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", directory, PROJECT_ROOT)
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    find_program("git")
    if not (PROJECT_ROOT / ".git").exists():
        pytest.skip("the project is not a git checkout")
    return f"git+{PROJECT_ROOT.as_uri()}"


@pytest.mark.parametrize("get_install_source", [build_wheel, get_git_url])
def test_installed_package_serves_result(get_install_source, tmp_path):
    venv_directory = tmp_path / "environment"
    venv.create(venv_directory)
    # Reuse the installed dependencies to avoid downloads. This excludes the editable install.
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    install_arguments = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run_pip("--python", venv_directory / "bin/python", *install_arguments, get_install_source(tmp_path))
    assert (site_packages / "models/manifest.json").is_file()

    executable_path = str(venv_directory / "bin/prostate-cad")
    service = Service(tmp_path)
    service.gateway.command[0] = executable_path
    with service:
        service.upload_files(*write_study(tmp_path / "study"))
        uid = DEFAULT_OPTIONS.study_instance_uid
        assert service.wait_for_result(uid)["candidates"][0]["side"] == "left"
        assert service.http.get(f"/studies/{uid}/result/sr").content[128:132] == b"DICM"
        assert service.http.get(service.url, follow_redirects=True).status_code == 200
