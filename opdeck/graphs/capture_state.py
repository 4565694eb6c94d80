"""The state of the capture under way. Backends read it without importing the recorder."""

import threading


class _Capture(threading.local):
    under_way = False  # a `RecordedGraph` is being captured
    may_draw = True  # a device's capture may draw random numbers


this_thread = _Capture()

# Held for a whole capture off the CPU. A process can have only one, and before torch 2.13 no other
# thread can draw from the device's generator meanwhile.
device_capture_lock = threading.RLock()


def is_capturing() -> bool:
    return this_thread.under_way
