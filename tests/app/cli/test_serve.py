"""Tests of `prostate-cad serve` and `prostate-cad token`."""

import re
import shlex
import socket
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pydicom
import pytest
from pydicom import uid as uids
from typer.testing import CliRunner

from app.cli.main import cli
from tests.support.images import create_image, create_zip, encode_dataset
from tests.support.memory import get_peak_rss_mib
from tests.support.programs import CLI_EXECUTABLE, find_program
from tests.support.service import Service, build_environment

MIB = 2**20


def test_demo_prints_candidates_and_valid_commands_on_repeated_runs(tmp_path):
    with Service(tmp_path, arguments=["--demo"], ADMIN_TOKEN="", QUIET_SECONDS=3600) as service:
        service.gateway.wait_for_log("Still serving|demo failed")
        assert service.gateway.terminate() == 0
        first_log = service.log
        service.start_gateway()
        service.gateway.wait_for_log("Still serving|demo failed", len(first_log))
        second_log = service.log[len(first_log) :]

        for command in re.findall(r"curl .*", second_log):
            _, *arguments = shlex.split(command)
            subprocess.run([find_program("curl"), "-sf", *arguments], cwd=tmp_path, check=True)
        [admin_token] = re.findall(r"Admin token.*: (\S+)", first_log + second_log)
        audit_response = service.http.get("/audit", headers={"Authorization": f"Bearer {admin_token}"})
        data_paths = [service.data_dir, *service.data_dir.rglob("*")]

        assert audit_response.status_code == 200
        assert not [path for path in data_paths if path.exists() and path.stat().st_mode & 0o077]
    assert all("synthetic" in log and "1. Left" in log for log in (first_log, second_log))
    assert pydicom.dcmread(tmp_path / "sr.dcm").Modality == "SR"
    assert not [path for path in data_paths if path.is_file() and admin_token.encode() in path.read_bytes()]


def test_serve_reports_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = server_socket.getsockname()[1]
        process = subprocess.run(
            [CLI_EXECUTABLE, "serve", "--http-port", str(port), "--dicom-port", "0"],
            cwd=tmp_path,
            env=build_environment(),
            capture_output=True,
            text=True,
        )

    assert process.returncode == 2
    assert f"port {port}" in process.stderr
    assert "Traceback" not in process.stderr


def test_token_is_valid_from_creation_until_revocation(gateway):
    def run_token_command(*arguments):
        data_dir_option = ["--data-dir", str(gateway.database.data_dir)]
        return CliRunner().invoke(cli, ["token", *arguments, *data_dir_option])

    secret = run_token_command("create", "reporting", "--role", "read").stdout.strip()
    headers = {"Authorization": f"Bearer {secret}"}
    assert gateway.http.get("/studies", headers=headers).status_code == 200

    assert run_token_command("revoke", "reporting").exit_code == 0

    assert gateway.http.get("/studies", headers=headers).status_code == 401
    assert re.search(r"reporting +read +\S+ +\S+", run_token_command("list").stdout)
    assert "Use a different name" in str(run_token_command("create", "reporting", "--role", "read").exception)
    assert "no token" in str(run_token_command("revoke", "unknown").exception)


def create_deflate_bomb(uid, size_mib):
    """Return a deflated instance whose last element is `size_mib` MiB of zeros."""
    encoded_instance = encode_dataset(create_image(uid), uids.DeflatedExplicitVRLittleEndian)
    meta_end_offset = 144 + struct.unpack_from("<L", encoded_instance, 140)[0]
    padding_header = struct.pack("<HH2s2xL", 0xFFFC, 0xFFFC, b"OB", size_mib * MIB)
    compressor = zlib.compressobj(wbits=-15)
    chunks = (zlib.decompress(encoded_instance[meta_end_offset:], -15) + padding_header, bytes(MIB))
    compressed_head, compressed_zeros = (
        compressor.compress(chunk) + compressor.flush(zlib.Z_FULL_FLUSH) for chunk in chunks
    )
    return encoded_instance[:meta_end_offset] + compressed_head + compressed_zeros * size_mib + compressor.flush()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_gateway_rss_stays_below_300_mib_for_large_file_and_deflate_bomb(tmp_path, uid):
    large_path = tmp_path / "large.dcm"
    large_path.write_bytes(encode_dataset(create_image(uid, PixelData=b"", Rows=12_000, Columns=12_000)))
    with large_path.open("r+b") as file:
        end_offset = file.seek(-4, 2) + 4
        file.write(struct.pack("<L", 2 * 12_000**2))
        file.truncate(end_offset + 2 * 12_000**2)

    settings = {"QUIET_SECONDS": 3600, "MAX_INSTANCE_BYTES": 400 * MIB}
    with Service(tmp_path, **settings) as service, large_path.open("rb") as file:
        service.send_dicom(large_path)
        large_upload = service.http.post("/studies", files={"files": file}).json()
        deflate_bomb = create_deflate_bomb(uid, 4000)
        bomb_upload = service.upload_files(deflate_bomb, create_zip({"bomb": deflate_bomb})).json()
        peak_rss_mib = get_peak_rss_mib(service.gateway.popen.pid)
        memory_maps = Path(f"/proc/{service.gateway.popen.pid}/maps").read_text()

    assert large_upload["studies"][0]["instance_count"] == 1
    assert ["limit of 400 MiB" in skipped_file["reason"] for skipped_file in bomb_upload["skipped"]] == [True, True]
    assert peak_rss_mib < 300
    assert "SimpleITK" not in memory_maps  # SimpleITK alone would use about 100 MiB.
