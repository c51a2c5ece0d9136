"""File ingestion through the real `IngestionService`, without a gateway."""

from prostate_cad.service.access.audit import Actor
from prostate_cad.service.ingestion.service import IngestionService, Transfer
from prostate_cad.service.ingestion.uploads import Upload


def ingest_files(database, settings, files):
    with IngestionService(settings, database, lambda: None) as ingestion:
        upload = Upload(ingestion, Transfer(Actor("test", None)))
        for content in files:
            spool = upload.create_spool_file()
            spool.write(content)
            spool.close()
        assert not upload.store().skipped_files
