"""The soak run: concurrent senders, random fault injection and consistency checks.

There are two gateways, each with a job runner. Faults are injected into the first pair and the
servers. The second pair is never restarted, so that a leak shows in its memory usage.
"""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from sqlalchemy import select

from prostate_cad.service.db.tables import PENDING_STATUSES, ResultVersion
from prostate_cad.service.queries.overview import build_overview
from prostate_cad.service.queries.results import find_result, get_results_feed
from prostate_cad.service.queries.study_queries import find_study, get_study_detail
from tests.support.deployment import (
    Deployment,
    get_analysis_processes,
    get_runner_process,
    restart_process,
    strip_file_meta,
)
from tests.support.numbered_studies import NumberedStudy
from tests.support.service import TIMEOUT_S

LEASE_S = 5
# Short delays keep the run short. One job may be interrupted by many injected faults.
SOAK_SETTINGS = {"LEASE_SECONDS": LEASE_S, "RETRY_SECONDS": 0.1, "MAX_ATTEMPTS": 20, "QUIET_SECONDS": 1}
MAX_MEMORY_GROWTH_FRACTION = 0.10
BYTES_PER_MIB = 1024**2


@dataclass
class SoakReport:
    fault_counts: Counter = field(default_factory=Counter)
    acknowledged_count: int = 0
    failed_transfer_count: int = 0
    retry_count: int = 0
    version_count: int = 0
    memory_mib: list[dict[str, int]] = field(default_factory=list)
    """Resident memory of the uninterrupted processes after each round."""
    violations: list[str] = field(default_factory=list)


class SoakFaultInjector:
    """A fault injector with one public method per fault. It restarts targets that do not restart automatically."""

    def __init__(self, deployment):
        self._deployment = deployment
        self._target_service = deployment.services[0]
        self.fault_names = ["kill_gateway", "kill_analysis", "suspend_runner", "terminate_runner"]
        if deployment.is_scaled:
            self.fault_names += ["kill_worker", "crash_postgres", "kill_redis", "flush_redis"]

    def kill_gateway(self):
        self._target_service.gateway.kill()
        self._target_service.start_gateway()

    def kill_worker(self):
        self._target_service.workers[0].kill()
        self._target_service.workers[0].start()

    def kill_analysis(self):
        for analysis_process in self._deployment.wait_until(
            lambda: get_analysis_processes(get_runner_process(self._target_service))
        ):
            with suppress(psutil.NoSuchProcess):
                analysis_process.kill()

    def suspend_runner(self):
        process_group_id = get_runner_process(self._target_service).popen.pid
        os.killpg(process_group_id, signal.SIGSTOP)
        time.sleep(LEASE_S + 1)
        os.killpg(process_group_id, signal.SIGCONT)

    def terminate_runner(self):
        runner = get_runner_process(self._target_service)
        runner.terminate()
        restart_process(self._target_service, runner)

    def crash_postgres(self):
        self._deployment.postgres.restart()

    def kill_redis(self):
        self._deployment.redis.restart()

    def flush_redis(self):
        self._deployment.redis.flush()


def run_soak_test(directory, mode, study_count, sender_count, fault_count, seed, log_progress=lambda line: None):
    rng, report = random.Random(seed), SoakReport()
    studies = [NumberedStudy() for _ in range(study_count)]
    batches = [studies[start_index : start_index + sender_count] for start_index in range(0, study_count, sender_count)]
    with Deployment(directory, mode, service_count=2, **SOAK_SETTINGS) as deployment:
        injector = SoakFaultInjector(deployment)
        fault_plan = _plan_faults(injector.fault_names, fault_count, rng)
        for round_index, batch in enumerate(batches):
            deployment.wait_for_models()
            with ThreadPoolExecutor(sender_count) as pool:
                transfers = [
                    pool.submit(_send_study, deployment, study, random.Random(rng.random())) for study in batch
                ]
                for fault_name in fault_plan[round_index :: len(batches)]:
                    time.sleep(rng.uniform(0, 0.5 * len(batch)))
                    getattr(injector, fault_name)()
                    report.fault_counts[fault_name] += 1
            report.failed_transfer_count += sum(transfer.result() for transfer in transfers)
            report.memory_mib.append(_sample_memory_mib(deployment.services[1]))
            log_progress(f"Round {round_index + 1} of {len(batches)}: {report.memory_mib[-1]} MiB")
        _wait_for_empty_queue(deployment)
        for study in studies:
            _check_instances(deployment, study, report)
        _check_results(deployment, studies, report)
    return report


def _plan_faults(fault_names, fault_count, rng):
    fault_plan = []
    while len(fault_plan) < fault_count:
        fault_plan += rng.sample(fault_names, len(fault_names))
    return fault_plan[:fault_count]


def _send_study(deployment, study, rng):
    """Send `study`, retrying only unacknowledged instances. Return the failed attempt count."""
    directory = deployment.directory / "outbox" / study.uid
    unsent_paths = set(study.write(directory))
    send_files = _send_by_upload if rng.random() < 0.25 else _send_by_c_store
    deadline, failure_count = time.monotonic() + TIMEOUT_S, 0
    while unsent_paths := unsent_paths - send_files(rng.choices(deployment.services, (2, 1))[0], unsent_paths):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Study {study.uid} could not be sent within {TIMEOUT_S} s.")
        failure_count += 1
        time.sleep(1)
    shutil.rmtree(directory)
    return failure_count


def _send_by_c_store(service, paths):
    command = service.build_storescu_command(*sorted(paths), options=["-v"])
    log = subprocess.run(command, capture_output=True, text=True).stderr
    parts = re.split(r"I: Sending file: ", log)[1:]
    return {Path(part.splitlines()[0]) for part in parts if "Store Response (Success)" in part}


def _send_by_upload(service, paths):
    with suppress(httpx.TransportError):
        if service.upload_files(*paths).status_code == httpx.codes.ACCEPTED:
            return paths
    return set()


def _sample_memory_mib(service):
    runner = get_runner_process(service)
    pids = {"worker": runner.popen.pid} if service.workers else {}
    pids |= {"gateway": service.gateway.popen.pid}
    for analysis_process in get_analysis_processes(runner):
        pids["analysis"] = analysis_process.pid
    return {name: psutil.Process(pid).memory_info().rss // BYTES_PER_MIB for name, pid in pids.items()}


def _wait_for_empty_queue(deployment):
    def is_queue_empty():
        with deployment.database.read() as session:
            counts = build_overview(session).counts
        time.sleep(0.2)
        return not any(counts[status] for status in PENDING_STATUSES)

    with suppress(AssertionError):  # `_check_results` reports any unfinished studies.
        deployment.wait_until(is_queue_empty)


def _check_instances(deployment, study, report):
    stored_files, sent_files = deployment.read_stored_files(study.uid), study.get_files()
    report.acknowledged_count += len(sent_files)
    report.violations += [
        f"Instance {uid} was acknowledged, but is missing or altered."
        for uid, content in sent_files.items()
        if uid not in stored_files or strip_file_meta(stored_files[uid]) != strip_file_meta(content)
    ]


def _check_results(deployment, studies, report):
    """Add violations and counts to `report`. An interrupted transfer may validly add a version from fewer series."""
    with deployment.database.read() as session:
        feed = get_results_feed(session, limit=10**6).items
        likelihoods = set()
        for uid in (study.uid for study in studies):
            study_detail = get_study_detail(session, uid)
            if study_detail.status != "done":
                report.violations.append(f"Study {uid} has status {study_detail.status}: {study_detail.reason}")
                continue
            query = select(ResultVersion).filter_by(study_id=find_study(session, uid).id)
            rows = session.scalars(query.order_by(ResultVersion.version)).all()
            expected_versions = list(range(1, study_detail.version + 1))
            if [entry.version for entry in feed if entry.study_instance_uid == uid] != expected_versions:
                report.violations.append(f"The feed does not list each version of study {uid} exactly once.")
            if any(previous_row.fingerprint == next_row.fingerprint for previous_row, next_row in pairwise(rows)):
                report.violations.append(f"Study {uid} has consecutive versions with the same fingerprint.")
            if not all((deployment.database.data_dir / row.directory / "sr.dcm").exists() for row in rows):
                report.violations.append(f"A result version of study {uid} has no sr.dcm.")
            likelihoods.add(find_result(session, uid).likelihood)
            report.version_count += len(rows)
            details = [event.detail or "" for event in study_detail.timeline if event.kind == "running"]
            report.retry_count += sum(not text.startswith("Attempt 1,") for text in details)
    if len(likelihoods) > 1:
        report.violations.append(f"Identical images produced different likelihoods: {likelihoods}.")


def find_memory_leaks(memory_mib):
    """Yield a message for each process whose peak memory grew from the second to the last quarter."""
    quarter_length = len(memory_mib) // 4
    for name in memory_mib[0] if quarter_length else ():
        early_peak_mib, late_peak_mib = (
            max(sample.get(name, 0) for sample in samples)
            for samples in (memory_mib[quarter_length : 2 * quarter_length], memory_mib[-quarter_length:])
        )
        if late_peak_mib > early_peak_mib * (1 + MAX_MEMORY_GROWTH_FRACTION):
            yield f"The memory of the {name} process grew from {early_peak_mib} to {late_peak_mib} MiB."
