"""Lookup of the external programs that tests run."""

import os
import shutil
import sys
from pathlib import Path

import pytest

CLI_EXECUTABLE = str(Path(sys.executable).with_name("prostate-cad"))


def find_program(name):
    """Return the path of the system program `name`, or skip the test if it is not installed.

    Virtual environments are excluded, because pynetdicom's tools shadow DCMTK's there.
    """
    directories = [*os.get_exec_path(), "/usr/sbin", *Path("/usr/lib/postgresql").glob("*/bin")]
    system_directories = [str(directory) for directory in directories if not Path(directory, "../pyvenv.cfg").exists()]
    return shutil.which(name, path=os.pathsep.join(system_directories)) or pytest.skip(f"{name} is not installed")
