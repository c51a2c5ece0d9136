"""Generator of the upgrade test's fixture, from a checkout of release 0.1.0 (commit 9947be4).

    python -m tests.upgrade.generate_fixture RELEASE_CHECKOUT

The release runs only in subprocesses, through its CLI, its HTTP API and the two `_*_SCRIPT`
strings. Those strings use the release's module and symbol names, which must not be renamed.

| Archive member | Content |
|---|---|
| `bundles/RECIPE/` | A format 1 bundle, trained on synthetic studies |
| `study/` | The synthetic study, as uploaded |
| `predictions.json` | The output of `detect` for that study, by recipe |
| `BACKEND/data/`, `BACKEND/database.sql` | The data directory and a dump of schema 0001 |
| `BACKEND/expected.json` | The token and the release's HTTP responses |
"""

import argparse
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import SegmentationStorage, generate_uid

from tests.support.programs import CLI_EXECUTABLE, find_program
from tests.support.receivers import DicomReceiver, HttpReceiver
from tests.support.servers import Postgres, wait_until
from tests.support.service import Service, build_environment
from tests.upgrade.snapshots import (
    ARCHIVE_PATH,
    RECIPES,
    SQLITE_FILE_NAME,
    VERSIONS,
    fetch_json,
    fetch_version_snapshot,
    read_prediction,
)

_WRITE_STUDIES_SCRIPT = """
from pathlib import Path
from prostate_cad.dicom.synthetic.study import SyntheticOptions, lesion_position_lps, write_study

write_study(Path("fixture/study"), SyntheticOptions(with_dce=True))
rows = ["case,x,y,z,significant"]
# The last lesion is labelled benign, so that likelihoods do not saturate at 1.
for seed, side in enumerate(["left", "right", "left", "right", None, None, None, "right"], 1):
    options = SyntheticOptions(lesion_side=side, with_dce=True, seed=seed)
    write_study(Path(f"training/cases/case-{seed}"), options)
    position_lps = lesion_position_lps(options) if side else ("", "", "")
    rows.append(",".join(map(str, [f"case-{seed}", *position_lps, seed <= 4])))
Path("training/marks.csv").write_text("\\n".join(rows))
"""
_SHRINK_SEGMENTERS_SCRIPT = """
import sys
from pathlib import Path
from prostate_cad.detection.gland.mantra import Mantra
from prostate_cad.detection.gland.network import GlandNetwork
from prostate_cad.detection.manifest import Manifest, checksum

bundle_directory = Path(sys.argv[1])
manifest = Manifest.read(bundle_directory)
for segmenter_class, ensemble_field in ((GlandNetwork, "members"), (Mantra, "models")):
    path = bundle_directory / segmenter_class.FILE_NAME
    if path.exists():
        segmenter_class(getattr(segmenter_class.load(path), ensemble_field)[:1]).save(path)
        manifest.sha256[path.name] = checksum(path)
manifest.write(bundle_directory)
"""

# `Header` omits default values from its JSON, so these attributes make it persist more fields.
_OPTIONAL_STUDY_ATTRIBUTES = {
    "IssuerOfPatientID": "SYNTHETIC",
    "PatientBirthDate": "19600101",
    "ReferringPhysicianName": "SYNTHETIC^NOT A PHYSICIAN",
}
_LOCALIZER_ATTRIBUTES = {
    "SeriesNumber": 99,
    "SeriesDescription": "SYNTHETIC localizer",
    "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"],
    "SequenceName": "fl2d1",
    "InversionTime": 150,
    "ContentTime": "085901",
    "SeriesTime": "085900",
    "TriggerTime": 1000,
    "TemporalPositionIdentifier": 1,
    "TemporalResolution": 7000,
    "AcquisitionNumber": 1,
    "RescaleSlope": 2,
    "RescaleIntercept": 1,
    "LossyImageCompression": "01",
    "DiffusionBValue": 50,
    "DiffusionGradientOrientation": [1.0, 0.0, 0.0],
}
_QUANTIZATION_STEPS = {1: 64, 2: 8, 3: 128, 4: 32, 5: 32}
"""Pixel value steps by series number. They remove most of the noise, which does not compress."""
_STATUS_OUT_OF_RESOURCES = 0xA700


def run_command(*arguments, cwd=None, **settings):
    """Run a command with the service `settings`, and return its standard output."""
    command = list(map(str, arguments))
    return subprocess.check_output(command, cwd=cwd, env=build_environment(**settings), text=True)


def write_studies(work_directory):
    run_command(sys.executable, "-c", _WRITE_STUDIES_SCRIPT, cwd=work_directory)
    paths = sorted((work_directory / "fixture/study").iterdir())
    for path in paths:
        dataset = dcmread(path)
        dataset.update(_OPTIONAL_STUDY_ATTRIBUTES)
        step = _QUANTIZATION_STEPS[dataset.SeriesNumber]
        dataset.PixelData = ((dataset.pixel_array + step // 2) // step * step).tobytes()
        dataset.save_as(path)
    localizer = dcmread(paths[0])
    localizer.update(_LOCALIZER_ATTRIBUTES)
    localizer.SeriesInstanceUID = generate_uid(entropy_srcs=["localizer series"])
    localizer.SOPInstanceUID = generate_uid(entropy_srcs=["localizer instance"])
    localizer.save_as(paths[0].with_name("99-001.dcm"), enforce_file_format=True)


def train_bundle(work_directory, recipe):
    """Train a bundle of `recipe`, and keep one member of each segmenter ensemble."""
    bundle_directory = work_directory / "fixture/bundles" / recipe
    options = ["--recipe", recipe, "--name", recipe, "--no-report", "--out", bundle_directory]
    run_command(CLI_EXECUTABLE, "train", "training", *options, cwd=work_directory)
    run_command(sys.executable, "-c", _SHRINK_SEGMENTERS_SCRIPT, bundle_directory, cwd=work_directory)


def write_predictions(work_directory):
    predictions = {}
    for recipe in RECIPES:
        output_directory = work_directory / "detections" / recipe
        options = ["--model-dir", f"fixture/bundles/{recipe}", "--out", output_directory]
        run_command(CLI_EXECUTABLE, "detect", "fixture/study", *options, cwd=work_directory)
        predictions[recipe] = read_prediction(output_directory)
    (work_directory / "fixture/predictions.json").write_text(json.dumps(predictions, indent=1))


def write_service_state(work_directory, backend, database_url=None):
    """Run the release's service, and save its data directory, database and responses."""
    fixture_directory = work_directory / "fixture"
    service_directory = work_directory / backend
    service_directory.mkdir()
    with DicomReceiver() as destination, HttpReceiver(lambda _: (503, b"")) as webhook:
        # Only the first object is accepted, which leaves a partly completed delivery.
        destination.status_callback = lambda dataset: (
            0 if dataset.SOPClassUID == SegmentationStorage else _STATUS_OUT_OF_RESOURCES
        )
        with Service(
            service_directory,
            DATABASE_URL=database_url or "",
            MODEL_DIR=fixture_directory / "bundles/default",
            DESTINATIONS=destination.url,
            WEBHOOK_URL=webhook.url,
            WEBHOOK_SECRET="webhook-secret-of-the-tests",
            DELIVERY_RETRY_SECONDS=3600,
        ) as service:
            expected_state = populate_service(service, fixture_directory / "study")
            assert service.gateway.terminate() == 0, service.log
        expected_state["delivered_uids"] = [destination.stored_datasets[-1].SOPInstanceUID]
        expected_state["notification"] = json.loads(webhook.requests[-1].body)

    sqlite_path = service.data_dir / SQLITE_FILE_NAME
    dump = dump_postgres(database_url) if database_url else dump_sqlite(sqlite_path)
    output_directory = fixture_directory / backend
    ignore_database_files = shutil.ignore_patterns(f"{SQLITE_FILE_NAME}*")
    shutil.copytree(service.data_dir, output_directory / "data", ignore=ignore_database_files)
    # The state after a worker is killed between its commit and the build of the objects.
    (objects_directory,) = output_directory.glob("data/studies/*/*/results/2/objects")
    shutil.rmtree(objects_directory)
    for name, text in {"database.sql": dump, "expected.json": json.dumps(expected_state)}.items():
        assert str(work_directory) not in text, f"{name} contains the path {work_directory}."
        (output_directory / name).write_text(remove_host_name(text))


def populate_service(service, study_directory):
    """Create a token, two result versions and their deliveries. Return the responses."""
    token_command = [CLI_EXECUTABLE, "token", "create", "reporting", "--role", "read"]
    token = run_command(*token_command, **service.settings).strip()
    upload_response = service.upload_files(*sorted(study_directory.iterdir())).raise_for_status()
    study_uid = upload_response.json()["studies"][0]["study_instance_uid"]
    wait_until_idle(service, study_uid, version=1)
    service.http.put(f"/studies/{study_uid}/psa", json={"psa_ng_ml": 6.5}).raise_for_status()
    wait_until_idle(service, study_uid, version=2)
    return {
        "token": token,
        "study_uid": study_uid,
        "versions": [fetch_version_snapshot(service, study_uid, version) for version in VERSIONS],
        "responses": {
            path: fetch_json(service, path) for path in ("/studies", f"/studies/{study_uid}", "/results", "/jobs")
        },
        "audit_entries": fetch_json(service, "/audit", limit=1000)["items"],
    }


def wait_until_idle(service, study_uid, version):
    """Wait until `version` has its objects, and both of its deliveries have failed once."""
    assert service.wait_for_result(study_uid)["version"] == version

    def is_idle():
        deliveries = fetch_json(service, "/deliveries", status="pending")["items"]
        event_types = [event["kind"] for event in service.get_study(study_uid)["timeline"]]
        error_count = sum(bool(delivery["error"]) for delivery in deliveries)
        return error_count == 2 and event_types.count("objects") == version

    wait_until(is_idle, get_diagnostics=lambda: service.log)


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump())


def dump_postgres(url):
    """Return plain SQL, without the comments, psql commands and settings that vary by version."""
    dump = run_command(find_program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url)
    return re.sub(r"^(--|\\|SET ).*\n", "", dump, flags=re.MULTILINE)


def remove_host_name(text):
    """Replace the host name in worker names, which have the form HOST-PID-SUFFIX."""
    return re.sub(rf"{re.escape(socket.gethostname())}(?=-\d+-[0-9a-f]{{4}})", "host", text)


def write_archive(fixture_directory):
    """Write one archive, whose 64 MiB xz dictionary deduplicates the repeated files."""

    def clear_owner_and_mtime(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(ARCHIVE_PATH, "w:xz", preset=9) as archive:
        for path in sorted(fixture_directory.iterdir()):
            archive.add(path, path.name, filter=clear_owner_and_mtime)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release_checkout", type=Path)
    release_directory = parser.parse_args().release_checkout.resolve()
    os.environ["PYTHONPATH"] = str(release_directory)
    with tempfile.TemporaryDirectory() as temporary_directory, Postgres() as postgres:
        work_directory = Path(temporary_directory)
        package_path = run_command(sys.executable, "-Pc", "import app; print(app.__file__)")
        assert Path(package_path).is_relative_to(release_directory), package_path
        write_studies(work_directory)
        for recipe in RECIPES:
            train_bundle(work_directory, recipe)
        write_predictions(work_directory)
        write_service_state(work_directory, "sqlite")
        write_service_state(work_directory, "postgres", postgres.create_database())
        write_archive(work_directory / "fixture")


if __name__ == "__main__":
    main()
