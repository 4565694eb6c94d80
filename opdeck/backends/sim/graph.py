"""A recorded graph that is captured as `torch.cuda.CUDAGraph` is."""

from collections.abc import Hashable
from contextlib import ExitStack

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from opdeck.accelerator import Accelerator
from opdeck.graphs.capture_state import is_capturing
from opdeck.graphs.recording import RecordedGraph

from . import captures, kernels, timeline


def _require_capturable(optimizer: Optimizer, *_: object) -> None:
    """torch checks this on CUDA alone. Such an optimizer counts steps on the host, unrecorded."""
    if not is_capturing() or not type(optimizer).step.__module__.startswith("torch.optim"):
        return
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        raise RuntimeError(
            f"a graph can capture {type(optimizer).__name__} only with capturable=True"
        )


class Graph(RecordedGraph):
    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__()
        self._accelerator = accelerator
        self._recording = ExitStack()

    def capture_begin(self, pool: Hashable = None, capture_error_mode: str = "global") -> None:
        stream = timeline.current_stream()
        with timeline.lock:
            if captures.active:
                raise RuntimeError("a graph capture is already under way")
            self._recording.enter_context(self.capture(self._accelerator))
            self._recording.enter_context(register_optimizer_step_pre_hook(_require_capturable))
            self._claim = kernels.generator(stream.device_index).claim
            self._claim.is_held = True
            is_global = capture_error_mode == "global"
            captures.active = captures.Capture(stream.stream_id, stream.device_index, is_global)

    def capture_end(self) -> None:
        with timeline.lock:
            capture, captures.active = captures.active, None
            if capture is None:
                raise RuntimeError("no graph capture is under way")
            self._recording.close()
            timeline.current_stream().synchronize()  # a capture leaves no work pending
            if capture.broken_by:
                self.reset()
                raise RuntimeError(f"the graph capture failed, since {capture.broken_by} in it")
            self._claim.is_held = False
