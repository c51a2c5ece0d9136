"""DICOM and HTTP destinations on loopback, with configurable responses."""

import json
import threading
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from tests.support.outbox import RESULT_SOP_CLASSES


class DicomReceiver:
    """A storage SCP. `status_callback` returns the status for each dataset.

    A dataset is stored if its status is success or warning.
    """

    def __init__(
        self, sop_classes=RESULT_SOP_CLASSES, transfer_syntax=ExplicitVRLittleEndian, port=0, tls_context=None
    ):
        self.ae = AE("PACS")
        for sop_class in (*sop_classes, Verification):
            self.ae.add_supported_context(sop_class, transfer_syntax)
        self.port, self._tls_context = port, tls_context
        self.status_callback = lambda dataset: 0
        self.stored_datasets = []

    def __enter__(self):
        handlers = [(evt.EVT_C_STORE, self._handle_store)]
        self._server = self.ae.start_server(
            ("127.0.0.1", self.port), block=False, evt_handlers=handlers, ssl_context=self._tls_context
        )
        self.port = self._server.server_address[1]
        self.url = f"{'dicoms' if self._tls_context else 'dicom'}://PACS@127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    @property
    def stored_sop_classes(self):
        return [dataset.SOPClassUID for dataset in self.stored_datasets]

    def _handle_store(self, event):
        status = self.status_callback(event.dataset)
        if status in (0, 0xB000):
            self.stored_datasets.append(event.dataset)
        return status


class HttpReceiver:
    """An HTTP server. `response_callback` returns the status, the body and optional headers."""

    def __init__(self, response_callback, tls_context=None):
        self.response_callback = response_callback
        self.requests = []
        receiver = self

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                receiver.requests.append(self)
                status, body, *headers = receiver.response_callback(self)
                self.send_response(status)
                for header in (("Content-Length", len(body)), *headers):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
        if tls_context:
            self._server.socket = tls_context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def parse_stow_request(request):
    """Return the dataset in a single-part STOW-RS `request`."""
    mime_header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    (part,) = BytesParser().parsebytes(mime_header + request.body).get_payload()
    assert part.get_content_type() == "application/dicom"
    return dcmread(BytesIO(part.get_payload(decode=True)))


def build_stow_response(request, sequence_tag="00081199"):
    """Return a response body that lists the posted instance in the sequence `sequence_tag`.

    The default is the Referenced SOP Sequence, which reports success.
    """
    instance = {"00081155": {"vr": "UI", "Value": [parse_stow_request(request).SOPInstanceUID]}}
    return json.dumps({sequence_tag: {"vr": "SQ", "Value": [instance]}}).encode()
