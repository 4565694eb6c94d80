"""Finds builders, chooses each operator's kernel, and checks it before its first use.

1. Importing an op defines its operators in torch's dispatcher, with a default kernel that calls
   `dispatch.run`.
2. The first call for a device type tries the backend's own kernels, then each of its technologies,
   then the reference (`choice`). Each operator takes the first kernel that implements it, loads,
   and passes its check (`verdicts`, `harness`), so one op may run on several kernels.
3. A native library that was chosen for all of its operators is registered for the device, and the
   dispatcher then calls it directly. Any other kernel is looked up in Python at each call.

A call dispatches on its tensors' device and not on the accelerator, so a CPU-offloaded optimizer
works on a GPU host.
"""
