"""The one thing that PyTorch cannot ask of CUDA: an event that covers all streams."""

import ctypes
from functools import cache
from typing import Any

import torch


@cache
def load_driver() -> Any:
    """Return None unless the driver has `cuCtxRecordEvent`, which came with CUDA 12.5."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if torch.version.cuda and hasattr(driver, "cuCtxRecordEvent") else None


def record_all_streams() -> list[Any] | None:
    """Return events that follow all work that is queued on any device, or None on an error.

    This spoils a graph capture that is under way on any stream.
    """
    driver = load_driver()
    events = []
    for index in range(torch.cuda.device_count()):
        flags = ctypes.c_uint()
        is_in_use = ctypes.c_int()
        if driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_in_use)):
            return None
        if not is_in_use.value:
            continue
        with torch.cuda.device(index):
            # PyTorch creates its event at the first record, and the driver then records it anew.
            event = torch.cuda.current_stream().record_event()
            context = ctypes.c_void_p()
            if driver.cuCtxGetCurrent(ctypes.byref(context)):
                return None
            if driver.cuCtxRecordEvent(context, ctypes.c_void_p(event.cuda_event)):
                return None
        events.append(event)
    return events
