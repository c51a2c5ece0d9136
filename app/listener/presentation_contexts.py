"""Presentation context negotiation."""

from collections.abc import Iterable
from functools import lru_cache

from pydicom.uid import UID, AllTransferSyntaxes, JPIPHTJ2KReferencedDeflate
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.service_class import ServiceClass, StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from prostate_cad.dicom.parsing.encoding import DECODABLE_SYNTAXES
from prostate_cad.dicom.parsing.parser import MR_IMAGE_CLASSES

# Only the header of a non-MR instance is read. Accepting transfer syntaxes that cannot be decoded,
# such as video, avoids blocking the sender's forwarding queue.
_SYNTAXES_WITH_READABLE_HEADERS = [
    syntax
    for syntax in dict.fromkeys([*DECODABLE_SYNTAXES, *AllTransferSyntaxes])
    if syntax != JPIPHTJ2KReferencedDeflate
]


def select_contexts(proposed_contexts: Iterable[PresentationContext]) -> list[PresentationContext]:
    sop_classes = {context.abstract_syntax for context in proposed_contexts}
    return [_build_supported_context(uid) for uid in sop_classes if uid and uid.is_valid and _is_supported(uid)]


def _is_supported(sop_class_uid: UID) -> bool:
    service_class = uid_to_service_class(sop_class_uid)
    # pynetdicom has no service class for retired or private SOP classes, such as vendor raw data.
    is_unregistered_storage_class = service_class is ServiceClass and (
        sop_class_uid.is_private or sop_class_uid.startswith("1.2.840.10008.5.1.4.1.1.")
    )
    return is_unregistered_storage_class or service_class in (StorageServiceClass, VerificationServiceClass)


@lru_cache(maxsize=512)
def _build_supported_context(sop_class_uid: UID) -> PresentationContext:
    is_mr_image = sop_class_uid in MR_IMAGE_CLASSES
    transfer_syntaxes = DECODABLE_SYNTAXES if is_mr_image else _SYNTAXES_WITH_READABLE_HEADERS
    return build_context(sop_class_uid, list(transfer_syntaxes))
