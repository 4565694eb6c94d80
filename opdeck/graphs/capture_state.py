"""The capture that is under way. Backends ask without importing the recorder."""

import threading


class _Capture(threading.local):
    under_way = False  # of a recorded graph
    may_draw = True  # random numbers, in a device's capture


this_thread = _Capture()

# Held for a whole capture off the CPU. A process can have only one, and before torch 2.13 no other
# thread can draw from the device's generator meanwhile.
device_capture_lock = threading.RLock()


def is_capturing() -> bool:
    return this_thread.under_way
