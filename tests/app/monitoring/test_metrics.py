"""Tests of the metrics, and of the sample alert rules evaluated by promtool."""

import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dashboard_data import PACS_URL, DashboardData
from tests.support.images import ACCESSION_NUMBER, PATIENT_ID, PATIENT_NAME, create_image
from tests.support.programs import find_program

ALERT_RULES_PATH = Path(__file__).parents[3] / "docs/alerts.yml"
SECONDS_PER_DAY = 86_400


def scrape_metrics(gateway):
    response = gateway.http.get(f"{gateway.url}/metrics", headers=gateway.create_auth_headers("read"))
    return response.raise_for_status().text


def parse_samples(text):
    """Return sample values keyed by PromQL selector."""
    return {
        name
        + "{"
        + ",".join(f'{label_name}="{label_value}"' for label_name, label_value in labels.items())
        + "}": value
        for family in text_string_to_metric_families(text)
        for name, labels, value, *_ in family.samples
    }


def add_failure_conditions(dashboard_data):
    dashboard_data.add_completed_study("1.1")
    dashboard_data.fail_delivery()
    dashboard_data.add_failed_study("1.2")
    dashboard_data.add_study("1.3", quiet_period_s=-900)
    dashboard_data.add_worker(model_version=None, error="The bundle is corrupt.")


def test_metrics_report_service_state_without_patient_identifiers(gateway):
    dashboard_data = DashboardData(gateway)
    add_failure_conditions(dashboard_data)
    gateway.store_datasets(create_image("1.4"))

    text = scrape_metrics(gateway)

    samples = parse_samples(text)
    assert samples['prostate_cad_studies{status="failed"}'] == 1
    assert samples['prostate_cad_workers{state="ready"}'] == 0
    assert samples['prostate_cad_workers{state="broken"}'] == 1
    assert samples[f'prostate_cad_deliveries{{destination="{PACS_URL}",state="failed"}}'] == 1
    assert samples["prostate_cad_oldest_waiting_seconds{}"] >= 900
    assert samples['prostate_cad_c_store_total{status="success"}'] >= 1
    assert not [identifier for identifier in (PATIENT_NAME, PATIENT_ID, ACCESSION_NUMBER) if identifier in text]
    subprocess.run([find_program("promtool"), "check", "metrics"], input=text, text=True, check=True)


def assert_alerts_firing(directory, constant_samples, expected_alerts, extra_series=None):
    """Evaluate the rules after 20 minutes of samples. `extra_series` uses promtool notation."""
    series = {name: f"{value:.3f}+0x20" for name, value in constant_samples.items()} | (extra_series or {})
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected_samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected_alerts]
    rule_test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": expected_samples}],
    }
    path = directory / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERT_RULES_PATH)], "tests": [rule_test]}))
    subprocess.run([find_program("promtool"), "test", "rules", path], check=True)


def override_samples(samples, **values):
    """Override samples that a test cannot produce. Each must already exist in `samples`."""
    replacements = {f"prostate_cad_{name}{{}}": value for name, value in values.items()}
    assert replacements.keys() <= samples.keys()
    return samples | replacements


def test_alert_rules_do_not_fire_for_healthy_service(gateway, tmp_path):
    dashboard_data = DashboardData(gateway)
    dashboard_data.add_completed_study()
    dashboard_data.add_worker()

    assert_alerts_firing(tmp_path, override_samples(parse_samples(scrape_metrics(gateway)), disk_free_bytes=2**40), [])


def test_alert_rules_all_fire_under_failure_conditions(gateway, tmp_path):
    dashboard_data = DashboardData(gateway)
    for uid in ("2.1", "2.2", "2.3"):
        dashboard_data.add_study(uid)
        dashboard_data.finish_next_job("not_analysed")
    add_failure_conditions(dashboard_data)
    dashboard_data.request_analysis("1.1")  # Leaves no study with status "done".
    samples = override_samples(
        parse_samples(scrape_metrics(gateway)),
        disk_free_bytes=2**30,
        last_arrival_timestamp_seconds=-5 * SECONDS_PER_DAY,
    )
    extra_series = {
        'up{job="prostate-cad"}': "0+0x20",
        'prostate_cad_c_store_total{status="cannot_understand"}': "0+1x20",
        'prostate_cad_associations_rejected_total{reason="tls"}': "_x15 1+0x5",
    }

    (group,) = yaml.safe_load(ALERT_RULES_PATH.read_text())["groups"]
    assert_alerts_firing(tmp_path, samples, [rule["alert"] for rule in group["rules"]], extra_series)
