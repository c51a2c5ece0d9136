"""Header parsing, corrupt files, re-sent instances, zip archives and directories."""

import random
import struct
import subprocess
import tracemalloc
import zipfile
import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, generate_frames

from prostate_cad.dicom.loading.comparison import has_same_content
from prostate_cad.dicom.loading.directory import find_studies, open_study, read_study
from prostate_cad.dicom.loading.pixels import read_pixels
from prostate_cad.dicom.parsing.archives import Skipped, UploadSizeCounter, unpack_zip
from prostate_cad.dicom.parsing.header import Header, Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.errors import LimitExceededError, NotAnalysableError, UnreadableFileError
from prostate_cad.limits import MIB, Limits
from tests.support.programs import find_program
from tests.support.rewriting import storage
from tests.support.rewriting.study import encode_image, set_attributes, transform_pixels


@pytest.fixture
def image(study):
    return study.adc[5]


@pytest.fixture
def instance_factory(tmp_path):
    def save_instance(image, transfer_syntax=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.dcm"
        path.write_bytes(encode_image(image))
        if transfer_syntax:
            storage.transcode_files([path], transfer_syntax)
        return Instance(path, read_header(path))

    return save_instance


def split_at_data_set(file_bytes):
    data_set_offset = 144 + struct.unpack_from("<L", file_bytes, 140)[0]
    return file_bytes[:data_set_offset], file_bytes[data_set_offset:]


def create_zip(entries, compression=zipfile.ZIP_DEFLATED):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unpack_zip_bytes(content, output_directory, limits=None):
    with NamedTemporaryFile() as archive:
        archive.write(content)
        archive.flush()
        return list(unpack_zip(Path(archive.name), "a.zip", output_directory, UploadSizeCounter(limits or Limits())))


def test_header_round_trips_through_json(study):
    header = read_header(encode_image(storage.to_enhanced(study.dwi)))

    assert Header.from_json(header.to_json()) == header
    assert sorted({frame.b_value for frame in header.frames}) == [50, 800]


@pytest.mark.parametrize(
    ("character_set", "patient_name"),
    [
        ("ISO_IR 100", "Müller^Jürgen"),
        ("ISO_IR 144", "Иванов^Пётр"),
        ("ISO_IR 192", "Wang^XiaoDong=王^小東"),
        ("GB18030", "王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞"),
    ],
)
def test_read_header_decodes_name_in_each_character_set(image, character_set, patient_name):
    set_attributes([image], SpecificCharacterSet=character_set, PatientName=patient_name)

    assert read_header(encode_image(image)).patient_name == patient_name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("declared_character_set", "codec"), [("ISO IR 100", "latin-1"), ("NONSENSE12", "latin-1"), (" " * 10, "utf-8")]
)
def test_read_header_decodes_name_with_invalid_or_absent_character_set(image, declared_character_set, codec):
    image.PatientName = "X" * 12
    file_bytes = encode_image(image).replace(b"ISO_IR 192", declared_character_set.encode())

    header = read_header(file_bytes.replace(b"X" * 12, "Müller".encode(codec).ljust(12, b"\0")))

    assert header.patient_name == "Müller"


@pytest.mark.parametrize("transfer_syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_read_pixels_accepts_data_set_without_file_meta(image, transfer_syntax, tmp_path):
    image.file_meta.TransferSyntaxUID = transfer_syntax
    (tmp_path / "data_set").write_bytes(split_at_data_set(encode_image(image))[1])

    (pixels,) = read_pixels(Instance(tmp_path / "data_set", read_header(tmp_path / "data_set")))

    assert np.array_equal(pixels, image.pixel_array)


def test_read_header_ignores_icon_and_referenced_image_sequences(study, image):
    image.IconImageSequence = image.ReferencedImageSequence = study.t2[:1]
    for is_undefined_length in (False, True):
        image["IconImageSequence"].is_undefined_length = is_undefined_length
        study.t2[0].is_undefined_length_sequence_item = is_undefined_length

        header = read_header(encode_image(image))

        assert (header.sop_instance_uid, header.pixels.rows) == (image.SOPInstanceUID, image.Rows)
        assert header.pixels.length == len(image.PixelData)


@pytest.mark.parametrize("content", [b"", b"hello", b"\x89PNG" + bytes(500), b"%PDF-1.4" * 40])
def test_read_header_rejects_non_dicom_file(content):
    with pytest.raises(UnreadableFileError, match="not a DICOM file"):
        read_header(content)


@pytest.mark.parametrize("transfer_syntax", [None, uid.DeflatedExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_read_header_rejects_file_truncated_at_any_offset(image, instance_factory, transfer_syntax):
    file_bytes = instance_factory(image, transfer_syntax).path.read_bytes()

    for length in [*range(132, 1400, 7), len(file_bytes) // 2, len(file_bytes) - 4]:
        with pytest.raises(UnreadableFileError, match="truncated"):
            read_header(file_bytes[:length])


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_read_header_rejects_uid_with_path_characters(image):
    image.StudyInstanceUID = "../../etc"

    with pytest.raises(UnreadableFileError, match="StudyInstanceUID is not a valid UID"):
        read_header(encode_image(image))


@pytest.mark.parametrize(
    ("attributes", "expected_limit"),
    [
        ({"Rows": 65535, "Columns": 65535}, "512,000,000"),
        ({"Rows": 20000, "Columns": 20000, "BitsAllocated": 32}, "1 GiB"),
        ({"Rows": 1, "Columns": 1, "NumberOfFrames": 60000}, "50,000"),
    ],
)
def test_read_header_rejects_declared_size_over_limit(image, attributes, expected_limit):
    with pytest.raises(LimitExceededError, match=expected_limit):
        read_header(encode_image(set_attributes([image], **attributes)[0]))


def test_read_header_accepts_large_non_mr_clip(image):
    clip_attributes = {"Rows": 1080, "Columns": 1920, "NumberOfFrames": 600, "SamplesPerPixel": 3}
    set_attributes([image], SOPClassUID=uid.UltrasoundMultiFrameImageStorage, **clip_attributes)

    assert read_header(encode_image(image)).frames == ()


def test_read_header_rejects_deflate_bomb_in_bounded_memory(image):
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    bomb_bytes = split_at_data_set(encode_image(image))[0] + zlib.compress(bytes(48 * MIB), 1, wbits=-15)

    tracemalloc.start()
    with pytest.raises(LimitExceededError, match="32 MiB"):
        read_header(bomb_bytes, Limits(max_instance_bytes=32 * MIB))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 8 * MIB


def test_read_header_rejects_deep_nesting_and_zero_filled_data_set(image):
    file_meta = split_at_data_set(encode_image(image))[0]
    nested_sequence_start = b"\x08\x00\x40\x11SQ\0\0" + b"\xff" * 4 + b"\xfe\xff\x00\xe0" + b"\xff" * 4

    for data_set in (nested_sequence_start * 5000, bytes(MIB)):
        with pytest.raises(UnreadableFileError, match="damaged"):
            read_header(file_meta + data_set)


@pytest.mark.parametrize("transfer_syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_read_pixels_reads_file_over_in_memory_limit(image, instance_factory, transfer_syntax):
    transform_pixels([image], lambda pixels: np.full((3000, 3000), 7, np.uint16))
    image.file_meta.TransferSyntaxUID = transfer_syntax

    (pixels,) = read_pixels(instance_factory(image))

    assert (pixels.shape, pixels.min(), pixels.max()) == ((3000, 3000), 7, 7)


def test_read_pixels_preserves_negative_values_after_compression(image, instance_factory):
    set_attributes(transform_pixels([image], lambda pixels: pixels.astype(np.int16) - 2000), PixelRepresentation=1)

    for transfer_syntax in (uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless):
        (pixels,) = read_pixels(instance_factory(image, transfer_syntax))
        assert np.array_equal(pixels, image.pixel_array)


def test_read_pixels_rejects_corrupt_jpeg_and_decodes_next_image(image, instance_factory):
    """GDCM aborts on `corrupt_streams[0]`, and only prints a warning for `corrupt_streams[1]`."""
    valid_instance = instance_factory(image, uid.JPEGLosslessSV1)
    compressed_image = dcmread(valid_instance.path)
    stream = next(generate_frames(compressed_image.PixelData))
    frame_marker_offset = stream.index(b"\xff\xc3")
    corrupt_streams = (
        stream[:frame_marker_offset] + b"\x00\x01" + stream[frame_marker_offset:],
        stream[:800] + bytes(400) + stream[1200:],
        stream[:800],
        random.Random(0).randbytes(800),
    )

    for content in corrupt_streams:
        compressed_image.PixelData = encapsulate([content])
        with pytest.raises(UnreadableFileError, match="damaged"):
            list(read_pixels(instance_factory(compressed_image)))

    assert np.array_equal(next(read_pixels(valid_instance)), image.pixel_array)


def test_has_same_content_returns_true_for_transcoded_instance(study_template, instance_factory):
    image = study_template.create_study().dwi[0]
    stored_instance = instance_factory(image)
    image.file_meta.SourceApplicationEntityTitle = "ANOTHER"

    for transfer_syntax in [None, *list(storage.DCMTK_CONVERTERS)[:7]]:
        assert has_same_content(stored_instance, instance_factory(image, transfer_syntax)), transfer_syntax


@pytest.mark.parametrize(
    "apply_correction",
    [
        lambda images: transform_pixels(images, np.fliplr),
        lambda images: set_attributes(images, PatientID="corrected"),
        lambda images: set_attributes(images, PatientWeight=80),
        lambda images: set_attributes(images, PixelData=b"\0\0"),
    ],
)
def test_has_same_content_returns_false_for_corrected_instance(image, instance_factory, apply_correction):
    stored_instance = instance_factory(image)

    assert not has_same_content(stored_instance, instance_factory(apply_correction([image])[0]))


def test_has_same_content_compares_bytes_when_digests_collide(image, instance_factory):
    stored_instance = instance_factory(image)
    assert has_same_content(stored_instance, instance_factory(image), has_same_digest=True)

    transform_pixels([image], np.fliplr)
    assert not has_same_content(stored_instance, instance_factory(image), has_same_digest=True)


def test_has_same_content_returns_false_for_corrupt_stored_file(image, instance_factory):
    stored_instance = instance_factory(image)
    stored_instance.path.write_bytes(b"")

    assert not has_same_content(stored_instance, instance_factory(image))


def test_has_same_content_returns_false_for_corrected_document(image, instance_factory):
    set_attributes([image], SOPClassUID=uid.EncapsulatedPDFStorage, PixelData=None)
    stored_instance = instance_factory(set_attributes([image], EncapsulatedDocument=b"%PDF one")[0])

    assert not has_same_content(
        stored_instance, instance_factory(set_attributes([image], EncapsulatedDocument=b"%PDF two")[0])
    )


def test_open_study_returns_instances_and_skip_reasons_for_zipped_patient_cd(study, tmp_path):
    cd_directory = study.write(tmp_path / "disc")
    subprocess.run([find_program("dcmmkdir"), "+r", "+I"], cwd=cd_directory, check=True, capture_output=True)
    cd_entries = {path.name: path.read_bytes() for path in cd_directory.iterdir()}
    invalid_entries = {
        "__MACOSX/._IM0000": b"\0\5\x16\7" + bytes(200),
        "viewer/start.exe": b"MZ" + bytes(300),
        "viewer/data.zip": create_zip({"a": b"b"}),
        "partial.dcm": cd_entries["IM0001"][:5000],
    }
    duplicate_entries = {"../../copy": cd_entries["IM0002"], "/abs/コピー": cd_entries["IM0003"]}
    (tmp_path / "disc.zip").write_bytes(create_zip(cd_entries | invalid_entries | duplicate_entries))

    with open_study(tmp_path / "disc.zip") as study_index:
        assert len(study_index.instances) == 40
        assert len({instance.path.parent for instance in study_index.instances}) == 1

    reasons = {
        skipped_file.name.removeprefix("disc.zip/"): skipped_file.reason for skipped_file in study_index.skipped_files
    }
    assert set(reasons) == {"DICOMDIR", *invalid_entries}
    assert "DICOMDIR" in reasons["DICOMDIR"]
    assert "archive inside an archive" in reasons["viewer/data.zip"]
    assert "truncated" in reasons["partial.dcm"]
    assert not study_index.instances[0].path.parent.exists()


def test_unpack_zip_reports_reason_for_empty_or_corrupt_zip(image, tmp_path):
    zip_bytes = create_zip({"a": encode_image(image)})

    assert unpack_zip_bytes(create_zip({"directory/": b""}), tmp_path) == [Skipped("a.zip", "The zip is empty.")]
    assert "damaged" in unpack_zip_bytes(zip_bytes[:-30], tmp_path)[0].reason
    assert "damaged" in unpack_zip_bytes(zip_bytes[:100] + bytes(50) + zip_bytes[150:], tmp_path)[0].reason
    assert "deflate" in unpack_zip_bytes(create_zip({"a": b"b"}, zipfile.ZIP_BZIP2), tmp_path)[0].reason
    assert list(tmp_path.iterdir()) == []


def test_unpack_zip_rejects_oversized_zip_before_writing(tmp_path):
    bomb_bytes = create_zip({"a": bytes(2 * MIB), "b": bytes(2 * MIB)})

    with pytest.raises(LimitExceededError, match="3 MiB"):
        unpack_zip_bytes(bomb_bytes, tmp_path, Limits(max_upload_bytes=3 * MIB))
    assert "1 MiB" in unpack_zip_bytes(bomb_bytes, tmp_path, Limits(max_instance_bytes=MIB))[0].reason
    assert list(tmp_path.iterdir()) == []


def test_unpack_zip_skips_entry_larger_than_declared_size(tmp_path):
    bomb_bytes = create_zip({"a": bytes(4 * MIB)}).replace(struct.pack("<L", 4 * MIB), struct.pack("<L", 10))

    assert "damaged" in unpack_zip_bytes(bomb_bytes, tmp_path)[0].reason


def test_unpack_zip_rejects_oversized_central_directory(tmp_path):
    with pytest.raises(LimitExceededError, match="central directory"):
        unpack_zip_bytes(create_zip({f"{index}{'x' * 60000}": b"" for index in range(300)}), tmp_path)


@pytest.mark.parametrize("comment", [b"", b"x" * 65535], ids=["no_comment", "max_comment"])
@pytest.mark.parametrize("padding", [b"", bytes(8)], ids=["adjacent", "extensible_data"])
def test_unpack_zip_rejects_oversized_zip64_directory(tmp_path, comment, padding):
    record = struct.pack("<4sQ28xQQ", b"PK\6\6", 44 + len(padding), 16 * MIB + 1, 0)
    locator = struct.pack("<4sLQL", b"PK\6\7", 0, 0, 1)
    end_record = struct.pack("<4s16xH", b"PK\5\6", len(comment))

    with pytest.raises(LimitExceededError, match="central directory"):
        unpack_zip_bytes(record + padding + locator + end_record + comment, tmp_path)


def test_find_studies_raises_only_limit_errors_for_corrupt_zip(image, tmp_path):
    zip_bytes, rng = create_zip({"é": encode_image(image)[:300], "b": b"c"}), random.Random(0)

    for _ in range(400):
        corrupt_bytes = bytearray(zip_bytes)
        for _ in range(3):
            corrupt_bytes[rng.randrange(len(zip_bytes))] = rng.randrange(256)
        (tmp_path / "a.zip").write_bytes(corrupt_bytes)
        with suppress(LimitExceededError):
            assert find_studies(tmp_path / "a.zip", tmp_path).skipped_files


def test_read_study_requires_exactly_one_mr_study(study, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(NotAnalysableError, match=r"No DICOM images.*notes\.txt"):
        read_study(tmp_path)

    study.write(tmp_path / "a")
    set_attributes(study.images, StudyInstanceUID="1.2.3", SOPClassUID=uid.CTImageStorage)
    study.write(tmp_path / "b")
    assert read_study(tmp_path).t2.grid.shape[0] == 10

    set_attributes(study.images, SOPClassUID=uid.MRImageStorage)
    study.write(tmp_path / "b")
    with pytest.raises(NotAnalysableError, match="contains 2 studies"):
        read_study(tmp_path)
