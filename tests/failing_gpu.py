"""Failures as Metal has them, since the CPU back end has none."""

import io

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten


def _buffer_error(text, code):
    return f"[METAL] Command buffer execution failed: {text} ({code})."


_CALLBACK = "kIOGPUCommandBufferCallbackError"
REFUSED = "[malloc] Unable to allocate 554319936 bytes."
NO_MEMORY = _buffer_error("Insufficient Memory", f"00000008:{_CALLBACK}OutOfMemory")
WATCHDOG = _buffer_error("Impacting Interactivity", f"0000000e:{_CALLBACK}ImpactingInteractivity")
VICTIM = _buffer_error("Discarded (victim of GPU error/recovery)", f"5:{_CALLBACK}InnocentVictim")

# Each error, and what its explanation says.
ERRORS = {
    REFUSED: "refused 554 MB more",
    "[malloc_or_wait] Unable to allocate 554319936 bytes.": "refused 554 MB more",
    "[metal::malloc] Attempting to allocate 20000000000 bytes which is greater than the maximum"
    " allowed buffer size of 9000000000 bytes.": "20.0 GB is larger than Metal's largest buffer",
    "[metal::malloc] Resource limit (499000) exceeded.": "too many live buffers",
    NO_MEMORY: "GPU ran out of memory",
    WATCHDOG: "AGX_RELAX",
    _buffer_error("Caused GPU Timeout Error", f"00000002:{_CALLBACK}Timeout"): "watchdog",
    VICTIM: "victim of GPU error",
    _buffer_error("Caused GPU Hang Error", f"00000003:{_CALLBACK}Hang"): "GPU Hang",
    _buffer_error("Internal Error", "0000000e:Internal Error"): "Internal Error",
    _buffer_error(
        "Ignored (for causing prior errors)", f"4:{_CALLBACK}SubmissionsIgnored"
    ): "Ignored",
}


class FailingGpu:
    """A device that counts evaluations and synchronizations once it is armed.

    `fails` is given each count, and says whether that call fails. A `late` evaluation returns as
    usual with NaN in its results, and the next `synchronize` raises.
    """

    def __init__(self, monkeypatch, fails, message, late=False, names=None):
        self.calls = 0
        self.failures = 0
        self.is_armed = False
        self._is_due = False
        self._fails = fails
        self._message = message
        self._late = late
        for name in names or ("eval", "async_eval", "synchronize"):
            monkeypatch.setattr(mx, name, self._failing(getattr(mx, name), name == "synchronize"))

    def after(self, iteration):
        """A callback that arms it."""

        def arm(event):
            if event.event == "step" and event.iter == iteration:
                self.is_armed = True

        return arm

    def _failing(self, real, synchronizes):
        def call(*trees):
            if self.is_armed:
                self.calls += 1
            fails = self.is_armed and self._fails(self.calls)
            if fails:
                self.failures += 1
            if fails and self._late and not synchronizes:
                results = [leaf for _, leaf in tree_flatten(trees) if _is_computed(leaf)]
                real(*trees)
                for result in results:
                    np.asarray(result)[...] = np.nan
                self._is_due = True
            elif fails or (self._is_due and synchronizes):
                self._is_due = False
                raise RuntimeError(self._message)
            else:
                real(*trees)

        return call


def _is_computed(leaf):
    if not isinstance(leaf, mx.array) or leaf.dtype != mx.float32:
        return False
    graph = io.StringIO()
    mx.export_to_dot(graph, leaf)
    return "rectangle" in graph.getvalue()
