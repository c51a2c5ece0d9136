"""An in-process gateway on real sockets, without a job runner, to minimize startup time."""

import threading
from contextlib import ExitStack, closing, contextmanager

from pynetdicom import AE
from pynetdicom.sop_class import MRImageStorage, Verification

from app.context import AppContext
from app.http_server import HttpServer
from app.listener.server import StorageScp
from app.pynetdicom_adapter import protect_responses
from prostate_cad.service.access import tokens
from prostate_cad.service.db.database import Database
from prostate_cad.service.ingestion.service import IngestionService
from prostate_cad.settings import Settings
from tests.support.images import create_uid
from tests.support.service import ADMIN_TOKEN, GatewayClient

_DEFAULT_SETTINGS = {
    "http_port": 0,
    "dicom_port": 0,
    "admin_token": ADMIN_TOKEN,
    "min_free_bytes": 0,
    "drain_seconds": 0,
    "idle_seconds": 3600,
}


class LocalGateway(GatewayClient):
    def __init__(self, directory, verify=True, **settings):
        """Create a gateway. The keys of `settings` are `Settings` field names."""
        self.settings = Settings(data_dir=directory / "data", **_DEFAULT_SETTINGS | settings)
        self._verify = verify

    def __enter__(self):
        with ExitStack() as exit_stack:
            self.database = exit_stack.enter_context(closing(Database.open(self.settings)))
            self.ingestion = exit_stack.enter_context(IngestionService(self.settings, self.database, lambda: None))
            self.listener = exit_stack.enter_context(StorageScp(self.settings, self.ingestion))
            server = HttpServer(AppContext(self.settings, self.database, self.ingestion, lambda: None))
            thread = threading.Thread(target=server.serve_until_signalled)
            thread.start()
            exit_stack.callback(thread.join)
            exit_stack.callback(setattr, server, "should_exit", True)
            self.app = server.config.app
            self.connect(server.url, self.listener.port, verify=self._verify)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def create_auth_headers(self, role):
        """Return an Authorization header with a new token for `role`."""
        with self.database.write() as session:
            return {"Authorization": f"Bearer {tokens.create_token(session, create_uid(), role)}"}

    def list_stored_files(self):
        return sorted(self.database.data_dir.glob("studies/*/*/images/*"))

    def list_staging_files(self):
        return [path for path in self.ingestion.staging_directory.path.iterdir() if path.name != "lock"]

    @contextmanager
    def open_association(self, ae_title="PACS", contexts=None, **options):
        """Request an association and yield it, even if it was rejected."""
        sender = AE(ae_title)
        sender.acse_timeout = sender.dimse_timeout = sender.network_timeout = 120
        for sop_class, transfer_syntaxes in contexts or [(MRImageStorage, None), (Verification, None)]:
            sender.add_requested_context(sop_class, transfer_syntaxes)
        association = sender.associate("127.0.0.1", self.dicom_port, **options)
        protect_responses(association)
        try:
            yield association
        finally:
            association.release()

    def store_datasets(self, *datasets):
        """Send `datasets` by C-STORE, and return the responses."""
        contexts = {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}
        with self.open_association(contexts=contexts) as association:
            return [association.send_c_store(dataset) for dataset in datasets]
