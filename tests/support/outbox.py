"""A queue driver with destinations, whose results have a minimal file of each SOP class."""

import threading

from pydicom import uid
from sqlalchemy import select, update

from app.delivery.sender import DeliverySender
from app.delivery.webhook import build_payload
from prostate_cad.destinations import parse_destination
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.tables import Delivery, Status, Study
from prostate_cad.service.queries import delivery_queries, results
from prostate_cad.service.queues import deliveries, jobs
from tests.support.images import create_image_bytes
from tests.support.job_queue import QueueDriver, get_time_after

SOP_CLASS_BY_PATH = {
    "objects/seg.dcm": uid.SegmentationStorage,
    "sr.dcm": uid.Comprehensive3DSRStorage,
    "objects/map.dcm": uid.ParametricMapStorage,
    "objects/sc-0000.dcm": uid.SecondaryCaptureImageStorage,
    "objects/sc-0001.dcm": uid.SecondaryCaptureImageStorage,
    "objects/rtstruct.dcm": uid.RTStructureSetStorage,
}
RESULT_SOP_CLASSES = list(SOP_CLASS_BY_PATH.values())


class OutboxDriver(QueueDriver):
    def __init__(self, database, settings, *destinations, **overrides):
        defaults = {"lease_seconds": 3600, "delivery_retry_seconds": 3600}
        parsed_destinations = tuple(map(parse_destination, destinations))
        super().__init__(database, settings, destinations=parsed_destinations, **defaults | overrides)

    def add_completed_study(self, study_uid="1.1", **columns):
        self.add_study(study_uid, **columns)
        self.run_next_job()

    def run_next_job(self):
        super().run_next_job()
        self.schedule_deliveries()

    def schedule_deliveries(self):
        """Process the outbox, as the gateway does after a job finishes."""
        deliveries.process_outbox(self.database, self.settings, build_payload)

    def record_result(self, session, lease):
        super().record_result(session, lease)
        study = session.get_one(Study, lease.study_id)
        study_uid = study.study_instance_uid
        result_directory = self.database.data_dir / results.find_result(session, study_uid).directory
        (result_directory / "objects").mkdir()
        for instance_number, (relative_path, sop_class) in enumerate(SOP_CLASS_BY_PATH.items()):
            content = create_image_bytes(study_uid, instance_number, series_number=study.version, SOPClassUID=sop_class)
            (result_directory / relative_path).write_bytes(content)

    def request_analysis(self, study_uid="1.1"):
        self.run_command(study_commands.request_analysis, study_uid)

    def finish_next_job(self, status, reason="No reason."):
        """Finish the next job without creating a result version."""
        lease = self.lease_job()
        with self.database.write() as session:
            jobs.finish_job(session, *jobs.lock_leased_job(session, lease), Status(status), reason)
        self.schedule_deliveries()

    def set_last_sent_at(self, age_s):
        self.run_command(lambda session: session.execute(update(Study).values(last_sent_at=get_time_after(-age_s))))

    def make_deliveries_due(self):
        self.run_command(lambda session: session.execute(update(Delivery).values(due_at=get_utc_now())))

    def list_deliveries(self, **filters):
        """Return the deliveries, oldest first."""
        return self.run_query(delivery_queries.list_deliveries, self.settings, **filters).items[::-1]

    def list_lease_expiries(self):
        """Return each delivery's lease expiry, or None if it is not leased."""
        rows = self.run_query(lambda session: session.scalars(select(Delivery).order_by("id")).all())
        return [row.lease and row.due_at for row in rows]

    def list_notifications(self):
        query = select(Delivery.notification).filter_by(destination="webhook").order_by(Delivery.id)
        return self.run_query(lambda session: session.scalars(query).all())

    def create_sender(self, address=None):
        address = address or self.settings.destinations[0].address
        return DeliverySender(self.database, self.settings, address, threading.Event())
