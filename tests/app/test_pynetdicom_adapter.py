from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification

from app.pynetdicom_adapter import protect_responses
from tests.support.receivers import DicomReceiver


def test_protect_responses_hides_response_from_polling_thread():
    association = Association(AE(), "requestor")
    protect_responses(association)
    association.dimse.msg_queue.put((1, "response"))

    assert association.dimse.get_msg(block=False) == (None, None)
    assert association.dimse.get_msg(block=True) == (1, "response")


def test_protect_responses_detects_rejection_after_connection_closes():
    sender = AE("UNKNOWN")
    sender.add_requested_context(Verification)
    delaying_handlers = [(evt.EVT_REQUESTED, lambda event: event.assoc.dul.join())]
    with DicomReceiver() as pacs:
        pacs.ae.require_calling_aet = ["ALLOWED"]
        association = sender.associate("127.0.0.1", pacs.port, evt_handlers=delaying_handlers)
    protect_responses(association)

    assert association.is_rejected
    assert association.acceptor.primitive.reason_str == "Calling AE title not recognised"
