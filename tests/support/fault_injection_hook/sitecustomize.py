"""The subprocess side of `FaultInjector`, which needs no hook in the product code.

Python imports this module at startup if its directory is on PYTHONPATH. A fault is triggered when
the analysis opens an image that contains a UID for which a `UID.fault` file exists.
"""

import ctypes
import os
import resource
import sys
import threading
import time
from pathlib import Path

FAULT_DIRECTORY = Path(os.environ["FAULT_INJECTION_DIRECTORY"])
thread_state = threading.local()


def trigger_fault(fault_path):
    try:
        fault = fault_path.read_text()
    except FileNotFoundError:
        return  # The fault was cleared concurrently.
    fault_path.with_suffix(".triggered").write_text(str(os.getpid()))
    if fault == "hang":
        while fault_path.exists():
            time.sleep(0.02)
    elif fault == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif fault == "exhaust memory":
        bytearray(2**60)
    else:
        raise ValueError(fault)


def handle_audit_event(event, arguments):
    is_in_hook = getattr(thread_state, "is_in_hook", False)
    if event != "open" or is_in_hook or "/images/" not in str(arguments[0]):
        return
    thread_state.is_in_hook = True
    try:
        content = Path(arguments[0]).read_bytes()
        for fault_path in FAULT_DIRECTORY.glob("*.fault"):
            if fault_path.stem.encode() in content:
                trigger_fault(fault_path)
    finally:
        thread_state.is_in_hook = False


if sys.orig_argv[-3:-1] == ["prostate_cad.concurrency.child_process", "analysis"]:
    sys.addaudithook(handle_audit_event)
