"""Decoding of the stored pixel values of an instance's frames."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydicom import config, uid
from pydicom.encaps import generate_frames

from prostate_cad.concurrency.parallel import map_in_threads
from prostate_cad.dicom.loading.decoder import DECODER_COUNT, decode_frame
from prostate_cad.dicom.parsing.encoding import DECODABLE_SYNTAXES, open_data_set
from prostate_cad.dicom.parsing.header import Instance, PixelLayout
from prostate_cad.errors import UnreadableFileError

Pixels = NDArray[np.integer]


def read_pixels_batch(instances: Sequence[Instance]) -> Iterator[Iterable[Pixels]]:
    """Yield the frames of each instance, in order. Decode compressed files in parallel."""
    syntaxes = {instance.header.transfer_syntax_uid for instance in instances}
    if syntaxes.issubset(uid.UncompressedTransferSyntaxes):
        yield from map(read_pixels, instances)
        return
    yield from map_in_threads(list, map(read_pixels, instances), DECODER_COUNT)


def read_pixels(instance: Instance) -> Iterator[Pixels]:
    """Yield each frame as a (rows, columns) array, or raise `UnreadableFileError`."""
    layout = instance.header.pixels
    syntax = uid.UID(instance.header.transfer_syntax_uid, config.IGNORE)
    if layout is None or layout.samples != 1 or layout.bits_allocated not in (8, 16, 32):
        raise UnreadableFileError("it is not a grey-scale image (SamplesPerPixel 1, BitsAllocated 8, 16 or 32)")
    if syntax not in DECODABLE_SYNTAXES:
        raise UnreadableFileError(f"its transfer syntax ({syntax.name}) is not supported")
    with instance.path.open("rb") as file:
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            with open_data_set(file) as data_set:
                yield from _read_native_frames(data_set.stream, layout, "<")
        elif syntax.is_encapsulated:
            yield from _read_compressed_frames(file, layout, syntax)
        else:
            yield from _read_native_frames(file, layout, "<" if syntax.is_little_endian else ">")


def _read_native_frames(stream: BinaryIO, layout: PixelLayout, byte_order: str) -> Iterator[Pixels]:
    dtype = np.dtype(f"{byte_order}{'i' if layout.is_signed else 'u'}{layout.bits_allocated // 8}")
    frame_size_bytes = layout.rows * layout.columns * dtype.itemsize
    # One byte of padding is valid. `layout.columns` or more extra bytes mean that Rows or Columns is wrong.
    if not 0 <= layout.length - frame_size_bytes * layout.frame_count < layout.columns:
        raise UnreadableFileError(f"its length does not match Rows={layout.rows} and Columns={layout.columns}")
    unused_bit_count = layout.bits_allocated - layout.bits_stored
    stream.seek(layout.offset)
    for _ in range(layout.frame_count):
        frame_bytes = stream.read(frame_size_bytes)
        if len(frame_bytes) < frame_size_bytes:
            raise UnreadableFileError("the file has been truncated since it was received")
        frame = np.frombuffer(frame_bytes, dtype).reshape(layout.rows, layout.columns)
        # The unused high bits may contain an overlay, or lack sign extension.
        yield (frame << unused_bit_count) >> unused_bit_count if unused_bit_count else frame


def _read_compressed_frames(file: BinaryIO, layout: PixelLayout, syntax: uid.UID) -> Iterator[Pixels]:
    file.seek(layout.offset)
    encoded_frames = generate_frames(file, number_of_frames=layout.frame_count)
    for _ in range(layout.frame_count):
        try:
            frame = decode_frame(next(encoded_frames), layout, syntax)
        except (StopIteration, ValueError, struct.error):
            frame = None
        if frame is None:
            raise UnreadableFileError(f"its compressed data is damaged ({syntax.name})")
        yield frame
