"""Decoding of compressed frames in child processes.

Native decoders can abort or hang on corrupt data. In a child process this fails one frame instead
of the gateway or the job. Each process starts on first use and exits with its parent.
"""

import atexit
import faulthandler
import os
import re
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import LifoQueue
from tempfile import TemporaryFile
from typing import Any, cast

from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.decoders.base import get_decoder

from prostate_cad.concurrency.child_process import ChildExitedError, ChildProcess
from prostate_cad.dicom.parsing.header import PixelLayout

DECODER_COUNT = 2
"""One process for each of the CPU cores recommended per worker."""
_FRAME_TIMEOUT_S = 20
# pydicom's default, GDCM, takes over 1.5 times as long.
_PREFERRED_PLUGINS = {
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "pylibjpeg"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "pyjpegls"),
}
# libjpeg only prints these errors and returns a corrupt image. Under 10 extraneous bytes are padding.
_CORRUPT_JPEG_PATTERN = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)")
_DecodeRequest = tuple[bytes, PixelLayout, str]


class _DecoderProcess:
    def __init__(self) -> None:
        self._process: ChildProcess[_DecodeRequest] | None = None

    def decode_frame(self, frame_bytes: bytes, layout: PixelLayout, transfer_syntax: str) -> NDArray[Any] | None:
        try:
            process = self._ensure_running_process()
            process.send_request((frame_bytes, layout, str(transfer_syntax)))
            return cast(NDArray[Any] | None, process.receive_response())
        except ChildExitedError as error:
            if -error.exit_code in (signal.SIGKILL, signal.SIGTERM):
                raise RuntimeError(f"The decoder process was killed by signal {-error.exit_code}.") from error
            return None
        except BaseException:
            self.stop()  # Otherwise the next request would receive this frame's response.
            raise

    def _ensure_running_process(self) -> ChildProcess[_DecodeRequest]:
        if self._process is None or not self._process.is_alive:
            self.stop()
            # Start a new session, so that only the parent receives SIGINT from the terminal.
            self._process = ChildProcess("decoder", _serve_requests, start_new_session=True)
            try:
                self._process.receive_response()
            except ChildExitedError as error:
                raise RuntimeError(f"The decoder process exited with code {error.exit_code} at start-up.") from error
        return self._process

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process = None


class _DecoderPool:
    def __init__(self) -> None:
        self._reset_pool()
        atexit.register(self._stop_decoders)
        # Two processes that share the pipes would receive each other's responses.
        os.register_at_fork(after_in_child=self._reset_pool)

    def _reset_pool(self) -> None:
        # LIFO, so that a second process starts only when the first is busy.
        self._idle_decoders: LifoQueue[_DecoderProcess] = LifoQueue()
        for _ in range(DECODER_COUNT):
            self._idle_decoders.put(_DecoderProcess())

    def decode_frame(self, frame_bytes: bytes, layout: PixelLayout, transfer_syntax: str) -> NDArray[Any] | None:
        """Return the stored values of one frame, or None if it is corrupt."""
        decoder = self._idle_decoders.get()
        try:
            return decoder.decode_frame(frame_bytes, layout, transfer_syntax)
        finally:
            self._idle_decoders.put(decoder)

    def _stop_decoders(self) -> None:
        while not self._idle_decoders.empty():
            self._idle_decoders.get().stop()


decode_frame = _DecoderPool().decode_frame


def _serve_requests(connection: Connection) -> None:
    with TemporaryFile(buffering=0) as captured_output:
        for descriptor in (1, 2):
            os.dup2(captured_output.fileno(), descriptor)
        connection.send(None)  # Signals that start-up is complete.
        while True:
            request: _DecodeRequest = connection.recv()
            faulthandler.dump_traceback_later(_FRAME_TIMEOUT_S, exit=True)
            frame = _decode_with_pydicom(*request)
            faulthandler.cancel_dump_traceback_later()
            captured_output.seek(0)
            connection.send(None if _CORRUPT_JPEG_PATTERN.search(captured_output.read()) else frame)
            captured_output.seek(0)
            captured_output.truncate()


def _decode_with_pydicom(frame_bytes: bytes, layout: PixelLayout, transfer_syntax: str) -> NDArray[Any] | None:
    # pydicom does not pass 12-bit JPEG to GDCM, although GDCM detects the JPEG process from the data.
    decoder = get_decoder(uid.JPEGLossless if transfer_syntax == uid.JPEGExtended12Bit else transfer_syntax)
    pixel_options: dict[str, Any] = {
        "rows": layout.rows,
        "columns": layout.columns,
        "number_of_frames": 1,
        "samples_per_pixel": 1,
        "bits_allocated": layout.bits_allocated,
        "bits_stored": layout.bits_stored,
        "pixel_representation": int(layout.is_signed),
        "photometric_interpretation": "MONOCHROME2",
    }
    # Try the fastest plugin first, then all plugins, which pydicom denotes by "".
    for plugin in dict.fromkeys((_PREFERRED_PLUGINS.get(uid.UID(transfer_syntax), ""), "")):
        with suppress(Exception):  # Each plugin raises different exception types.
            return decoder.as_array(encapsulate([frame_bytes]), decoding_plugin=plugin, **pixel_options)[0]
    return None
