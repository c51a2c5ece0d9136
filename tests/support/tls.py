"""A certificate fixture for TLS tests."""

import subprocess

import pytest

from tests.support.programs import find_program


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1 and of its private key."""
    directory = tmp_path_factory.mktemp("tls")
    openssl_arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(
        [find_program("openssl"), *openssl_arguments.split()], cwd=directory, check=True, capture_output=True
    )
    return directory / "cert.pem", directory / "key.pem"
