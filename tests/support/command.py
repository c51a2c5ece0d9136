"""In-process CLI runner, which avoids the import time of a subprocess."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from app.cli.main import main


def run_cli(*arguments):
    stdout, stderr = StringIO(), StringIO()
    with (
        patch.object(sys, "argv", ["prostate-cad", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return SimpleNamespace(exit_code=exit_info.value.code, stdout=stdout.getvalue(), stderr=stderr.getvalue())
