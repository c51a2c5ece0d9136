"""Wrappers for third-party DICOM validators and parsers."""

import json
import os
import subprocess

from tests.support.programs import find_program


def _get_error_lines(process):
    lines = (process.stdout + process.stderr).decode(errors="replace").splitlines()
    return [line for line in lines if "Error" in line or "Exception" in line or "Abort" in line]


def get_dciodvfy_errors(path):
    process = subprocess.run([find_program("dciodvfy"), path], capture_output=True)
    assert process.stderr, f"dciodvfy printed no IOD name for {path}, so no validation ran."
    return _get_error_lines(process)


def get_sr_validator_errors(path):
    limits = ("xpathTotalOpLimit", "xpathExprOpLimit", "xpathExprGrpLimit")
    options = [f"-Djdk.xml.{limit}=0" for limit in limits] + ["-XX:TieredStopAtLevel=1"]
    process = subprocess.run(
        [find_program("DicomSRValidator"), path],
        capture_output=True,
        env=os.environ | {"JAVA_TOOL_OPTIONS": " ".join(options)},
    )
    # The exit status is always 0, so check the output for completion.
    assert b"Found Root Template TID_1500" in process.stdout, process
    assert b"IOD validation complete" in process.stdout, process
    return _get_error_lines(process)


def read_with_dcmtk(path):
    """Return the file at `path` in the DICOM JSON model."""
    process = subprocess.run([find_program("dcm2json"), path], capture_output=True, check=True)
    return json.loads(process.stdout)
