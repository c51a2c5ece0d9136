"""Delivery senders, with one thread per destination so that a slow destination does not block the others."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from app.delivery import c_store, stow, webhook
from app.delivery.transport import DeliveryError, InstanceRejectedError, OutboundInstance, create_tls_context
from prostate_cad.concurrency.periodic_task import PeriodicTask
from prostate_cad.destinations import Destination, DicomDestination
from prostate_cad.service.db.database import Database
from prostate_cad.service.queues import deliveries
from prostate_cad.service.queues.deliveries import WEBHOOK_ADDRESS, DeliveryLease
from prostate_cad.service.storage.result_files import ResultFiles
from prostate_cad.settings import Settings

POLL_INTERVAL_S = 0.5
ERROR_BACKOFF_S = 5
STOP_TIMEOUT_S = 3

logger = logging.getLogger(__name__)


class _DeliveryInterruptedError(Exception):
    """The gateway is stopping, the study has new input, or the lease was lost."""


@contextmanager
def run_delivery_senders(database: Database, settings: Settings) -> Iterator[None]:
    """Send deliveries for the duration of the context. Several processes can share a database."""
    addresses = deliveries.list_addresses(settings)
    if addresses:
        create_tls_context(settings)  # Validate the certificate files at startup.
    stop_event = threading.Event()
    senders = {address: DeliverySender(database, settings, address, stop_event) for address in addresses}
    tasks = [
        PeriodicTask(f"delivery to {address}", sender.send_due_deliveries, POLL_INTERVAL_S)
        for address, sender in senders.items()
    ]
    for task in tasks:
        task.start()
    process_outbox = partial(deliveries.process_outbox, database, settings, webhook.build_payload)
    try:
        with PeriodicTask("outbox processing", process_outbox, POLL_INTERVAL_S):
            yield
    finally:
        stop_event.set()
        # A thread that is blocked on its destination is abandoned, and its lease expires.
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for task in tasks:
            task.stop(max(deadline - time.monotonic(), 0))


def check_destination(destination: Destination, settings: Settings) -> None:
    """Raise DeliveryError with the cause if `destination` does not respond. Store nothing."""
    if isinstance(destination, DicomDestination):
        c_store.check_connection(destination, settings)
    else:
        stow.check_connection(destination, settings)


class DeliverySender:
    """The sender for one destination, or for the webhook."""

    def __init__(self, database: Database, settings: Settings, address: str, stop_event: threading.Event) -> None:
        self._database = database
        self._settings = settings
        self._address = address
        self._stop_event = stop_event

    def send_due_deliveries(self) -> None:
        try:
            while not self._stop_event.is_set() and self.send_next_delivery():
                pass
        except Exception:
            logger.exception("Failed to process deliveries to %s.", self._address)
            self._stop_event.wait(ERROR_BACKOFF_S - POLL_INTERVAL_S)

    def send_next_delivery(self) -> bool:
        """Attempt the delivery with the earliest due time. Return False if none is due."""
        with self._database.read() as session:
            delivery_id = deliveries.find_next_due_id(session, self._settings, self._address)
        if delivery_id is None:
            return False
        with self._database.write() as session:
            lease = deliveries.lease_delivery(session, self._settings, delivery_id)
        if lease:
            self._attempt_delivery(lease)
        return True

    def _attempt_delivery(self, lease: DeliveryLease) -> None:
        try:
            with self._run_heartbeat(lease):
                self._send_delivery(lease)
        except _DeliveryInterruptedError:
            with self._database.write() as session:
                deliveries.requeue_delivery(session, lease)
        except DeliveryError as error:
            logger.warning("Delivery %d to %s failed. %s", lease.delivery_id, self._address, error)
            self._record_failure(lease, str(error))
        except Exception:
            logger.exception("Delivery %d to %s failed.", lease.delivery_id, self._address)
            self._record_failure(lease, f"Internal error. See the log for delivery {lease.delivery_id}.")
        else:
            with self._database.write() as session:
                deliveries.mark_delivered(session, lease)
            logger.info("Delivery %d to %s is complete.", lease.delivery_id, self._address)

    def _record_failure(self, lease: DeliveryLease, cause: str) -> None:
        with self._database.write() as session:
            deliveries.fail_attempt(session, self._settings, lease, cause)

    def _send_delivery(self, lease: DeliveryLease) -> None:
        if self._address == WEBHOOK_ADDRESS:
            assert lease.notification is not None
            webhook.post_notification(lease.notification, self._settings)
            return
        assert lease.result_directory is not None
        destinations = self._settings.destinations
        destination = next(destination for destination in destinations if destination.address == self._address)
        result_files = ResultFiles(self._database.data_dir / lease.result_directory)
        instances = [
            OutboundInstance.from_file(path)
            for object_type in destination.object_types
            for path in result_files.get_paths(object_type)
        ]
        if unsent_instances := [
            instance for instance in instances if instance.sop_instance_uid not in lease.stored_uids
        ]:
            with self._open_connection(destination, unsent_instances) as store_instance:
                self._store_instances(lease, unsent_instances, store_instance)

    def _open_connection(
        self, destination: Destination, instances: list[OutboundInstance]
    ) -> AbstractContextManager[Callable[[OutboundInstance], None]]:
        if isinstance(destination, DicomDestination):
            return c_store.open_connection(destination, self._settings, instances)
        return stow.open_connection(destination, self._settings)

    def _store_instances(
        self,
        lease: DeliveryLease,
        instances: list[OutboundInstance],
        store_instance: Callable[[OutboundInstance], None],
    ) -> None:
        """Store `instances`. After a rejection, skip that SOP class until the next attempt."""
        rejections_by_class: dict[str, str] = {}
        for instance in instances:
            if instance.sop_class_uid in rejections_by_class:
                continue
            with self._database.read() as session:
                can_send = deliveries.can_send(session, self._settings, lease)
            if self._stop_event.is_set() or not can_send:
                raise _DeliveryInterruptedError
            try:
                store_instance(instance)
            except InstanceRejectedError as error:
                rejections_by_class[instance.sop_class_uid] = str(error)
            else:
                with self._database.write() as session:
                    deliveries.record_stored_instance(session, lease, instance.sop_instance_uid)
        if rejections_by_class:
            raise DeliveryError(" ".join(rejections_by_class.values()))

    @contextmanager
    def _run_heartbeat(self, lease: DeliveryLease) -> Iterator[None]:
        interval_s = self._settings.lease_seconds / 3
        task = PeriodicTask("lease renewal", partial(self._renew_lease, lease), interval_s, initial_delay_s=interval_s)
        task.start()
        try:
            yield
        finally:
            task.stop(timeout_s=0)

    def _renew_lease(self, lease: DeliveryLease) -> None:
        try:
            with self._database.write() as session:
                deliveries.renew_lease(session, self._settings, lease)
        except SQLAlchemyError:
            logger.warning("The lease of delivery %d was not renewed.", lease.delivery_id)
