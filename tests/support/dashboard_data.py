"""Test data for the dashboard and monitoring, in a gateway that runs no jobs."""

from sqlalchemy import delete, select

from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.tables import AuditEntry, Delivery, Study, Worker
from prostate_cad.service.queries import results
from prostate_cad.service.queues import deliveries, workers
from prostate_cad.service.storage.map_files import save_maps
from tests.support.outbox import OutboxDriver
from tests.support.results import create_blank_t2, create_maps

PACS_URL = "dicom://PACS@127.0.0.1:1"  # Never contacted: no delivery sender runs.


class DashboardData(OutboxDriver):
    """An outbox driver that first deletes all studies, workers and audit entries."""

    def __init__(self, gateway):
        super().__init__(gateway.database, gateway.settings, PACS_URL, delivery_attempts=1)
        with self.database.write() as session:
            for table in (Study, Worker, AuditEntry):
                session.execute(delete(table))

    def add_worker(self, name="worker", model_version="model-7", error=None, ttl_s=3600):
        self.run_command(workers.record_heartbeat, name, ttl_s, model_version, error)

    def add_failed_study(self, uid="1.1", reason="The disk was full.", **columns):
        self.add_study(uid, **columns)
        self.finish_next_job("failed", reason)

    def add_study_with_maps(self, result, uid="1.1", **columns):
        """Add a completed study with the maps of `create_maps`: 20 slices and no high-b image."""
        self.add_completed_study(uid, **columns)
        with self.database.write() as session:
            row = results.find_result(session, uid)
            row.document = result.model_dump_json()
        maps = create_maps(create_blank_t2(), result.candidates)
        save_maps(maps, self.database.data_dir / row.directory / "maps.npz")

    def add_version(self, uid="1.1"):
        self.run_command(study_commands.request_analysis, uid)
        self.run_next_job()

    def fail_delivery(self, error_message="The PACS rejected the association."):
        with self.database.write() as session:
            latest_delivery_id = session.scalar(select(Delivery.id).order_by(Delivery.id.desc()))
            lease = deliveries.lease_delivery(session, self.settings, latest_delivery_id)
            deliveries.fail_attempt(session, self.settings, lease, error_message)
