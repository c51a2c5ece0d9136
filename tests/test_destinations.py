import pytest

from prostate_cad.destinations import DicomDestination, ObjectKind, parse_destination


def test_parse_destination_defaults_to_all_object_types():
    assert parse_destination(" dicom://MY%20PACS@pacs.example:104 ") == DicomDestination(
        "dicom://MY%20PACS@pacs.example:104",
        ("seg", "sr", "map", "sc", "rtstruct"),
        "MY PACS",
        "pacs.example",
        104,
        uses_tls=False,
    )


def test_parse_destination_orders_seg_before_sr():
    destination = parse_destination("dicoms://Biopsy@[::1]:2762?objects=SR+seg")
    assert destination.object_types == (ObjectKind.SEG, ObjectKind.SR)
    assert (destination.ae_title, destination.host, destination.uses_tls) == ("Biopsy", "::1", True)


@pytest.mark.parametrize("path", ["/dicom-web", "/dicom-web/", "/dicom-web/studies"])
def test_dicomweb_address_is_root_url_without_credentials(path):
    destination = parse_destination(f"https://cad:p%40ss@pacs.example:8443{path}?objects=sc")
    assert destination.address == "https://pacs.example:8443/dicom-web"
    assert destination.credentials == ("cad", "p@ss")
    assert "p@ss" not in repr(destination)


def test_token_preserves_plus_signs_and_is_omitted_from_repr():
    destination = parse_destination("https://pacs.example/rs?token=ab+c/d==")
    assert destination.token == "ab+c/d=="
    assert "ab+c" not in repr(destination)


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("pacs.example:104", "must be dicom://"),
        ("ftp://cad:secret@pacs.example", "must be dicom://"),
        ("dicom://pacs.example:104", "AE@host:port"),
        ("dicom://PACS@pacs.example", "AE@host:port"),
        ("dicom://PACS@pacs.example:99999", "port"),
        ("https://cad:secret/x@pacs.example", "port"),
        ("dicom://SEVENTEEN_LETTERS@pacs.example:104", "16"),
        ("dicom://PACS@pacs.example:104?objects=pdf", "seg"),
        ("dicom://PACS@pacs.example:104?objects=", "seg"),
        ("dicom://PACS@pacs.example:104?token=secret", "unknown option"),
        ("https://cad:secret@pacs.example?token=secret", "either"),
        ("https://pacs.example?token=secret%0D%0A", "either"),
    ],
)
def test_parse_destination_rejects_invalid_url_without_leaking_secret(url, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error_info:
        parse_destination(url)
    assert "secret" not in str(error_info.value)
