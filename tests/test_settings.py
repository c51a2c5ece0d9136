import re
from pathlib import Path

import pytest

from prostate_cad.errors import UserError
from prostate_cad.settings import Settings, load_settings


def test_defaults_bind_loopback_and_disable_delivery_and_retention():
    settings = Settings()
    assert (settings.host, settings.destinations, settings.webhook_url) == ("127.0.0.1", (), None)
    assert (settings.keep_images_days, settings.keep_results_days) == (None, None)


def test_load_settings_prefers_flags_and_ignores_empty_variables(monkeypatch):
    monkeypatch.setenv("PROSTATE_CAD_HTTP_PORT", "1")
    monkeypatch.setenv("PROSTATE_CAD_DICOM_PORT", "2")
    monkeypatch.setenv("PROSTATE_CAD_QUIET_SECONDS", "")
    settings = load_settings(http_port=3, dicom_port=None)
    assert (settings.http_port, settings.dicom_port, settings.quiet_seconds) == (3, 2, 20)


def test_load_settings_splits_lists_at_commas(monkeypatch):
    monkeypatch.setenv("PROSTATE_CAD_ALLOWED_CALLERS", "A@10.0.0.1, B@10.1.0.0/16,")
    assert load_settings().allowed_callers == ("A@10.0.0.1", "B@10.1.0.0/16")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HTTP_PORT", "70000"),
        ("AE_TITLE", "SEVENTEEN_LETTERS"),
        ("QUIET_SECONDS", "nan"),
        ("QUIET_SECONDS", "1e30"),
        ("BROKER_URL", "rediz://:hunter2@localhost"),
        ("KEEP_IMAGES_DAYS", "-1"),
        ("TLS_CERT", "no-such-file.pem"),
        ("TLS_KEY", __file__),
        ("WEBHOOK_URL", "https://ris.example/hunter2"),
        ("DESTINATIONS", "ftp://user:hunter2@pacs.example"),
        ("DESTINATIONS", "dicom://A@pacs.example:104,dicom://A@pacs.example:104"),
    ],
)
def test_load_settings_names_invalid_variable_without_leaking_value(monkeypatch, name, value):
    monkeypatch.setenv(f"PROSTATE_CAD_{name}", value)
    with pytest.raises(UserError, match=f"PROSTATE_CAD_{name}") as error_info:
        load_settings()
    assert "hunter2" not in str(error_info.value)


def test_settings_repr_omits_secrets():
    secret_settings = dict.fromkeys(("admin_token", "webhook_secret", "database_url"), "hunter2")
    url_settings = dict.fromkeys(("webhook_url", "destinations"), "https://user:hunter2@pacs.example")
    assert "hunter2" not in repr(Settings(**secret_settings, **url_settings))


def test_docs_list_every_setting_with_actual_default():
    docs_text = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    documented_defaults = {
        name.lower(): default
        for names, default in re.findall(r"^\| (`.*?) \| (.*?) \|", docs_text, re.MULTILINE)
        for name in re.findall(r"\w+", names)
    }
    assert documented_defaults.keys() == Settings.model_fields.keys()
    literal_defaults = {name: text.strip("`") for name, text in documented_defaults.items() if text.startswith("`")}
    assert Settings(**literal_defaults) == Settings()
