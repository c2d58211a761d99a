"""Find a run's profile: the one that it began with, a stored one, a new one, or fixed values."""

from dataclasses import dataclass, replace
from typing import Any

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.device import backend, failures, footprint, meter
from mlxtune.device.profile import Profile, fixed_profile
from mlxtune.engine import Engine, Support
from mlxtune.plan import profile_files
from mlxtune.plan.block_timer import BlockTimer
from mlxtune.plan.measured_profile import Ending, Measurement, is_faster_than, measure

# No tile fills a GPU with a smaller block, whose times would only be those of its kernels' starts.
_SMALLEST_BLOCK_BYTES = 2**21


@dataclass
class Profiler:
    """Finds the profile for each way in which a run's model is loaded.

    `resumed` is the profile in a resumed run's checkpoint, which is empty if that stores none.
    """

    settings: Config
    resumed: dict[str, Any] | None = None
    _measurement: Measurement | None = None  # So that loading again does not measure again.

    def without_measuring(self, engine: Engine) -> Profile:
        """Return the fixed values, changed by a checkpoint and by the user's `tile_tokens`."""
        profile = fixed_profile(engine.model).with_json(self.resumed or {})
        return replace(profile, tile_tokens=self.settings.tile_tokens or profile.tile_tokens)

    def find(self, engine: Engine, room: int) -> Profile:
        """Return the profile of a loaded model. Measuring it may take `room` bytes."""
        fixed = self.without_measuring(engine)
        is_decided = self.resumed is not None or self.settings.tile_tokens
        has_blocks_to_train = self.settings.trains and engine.support is not Support.WHOLE
        if backend.on_cpu() or is_decided or not has_blocks_to_train:
            return fixed
        if self._measurement and self._measurement.ending is not Ending.OUT_OF_ROOM:
            return self._measurement.profile(fixed)
        timer = BlockTimer(engine)
        if timer.block_bytes < _SMALLEST_BLOCK_BYTES:
            return fixed
        try:
            self._measurement = _stored_or_new(timer, room)
        except (RuntimeError, MemoryError) as error:
            failure = failures.recognize(error)
            if not failure or failure.kind != "memory":
                raise
            self._measurement = Measurement({}, Ending.OUT_OF_ROOM)
        if self._measurement.ending is Ending.OUT_OF_ROOM:
            meter.recover()
        return self._measurement.profile(fixed)


def _stored_or_new(timer: BlockTimer, room: int) -> Measurement:
    """Return the stored measurement if it still holds. Else measure, and store a sound result."""
    path = profile_files.path_for(timer.kind)
    stored = profile_files.read(path)
    if stored and not is_faster_than(stored, timer, room):
        return stored
    measurement = measure(timer, room)
    if measurement.ending is Ending.NOISY:
        notices.warn(
            "profile-noisy",
            "The GPU's speed varied too much to measure, so this run takes a fixed tile. Another"
            " program may be using the GPU. The next run measures again.",
        )
    elif measurement.ending is not Ending.OUT_OF_ROOM:  # Another run may have more room.
        profile_files.write(path, measurement)
    footprint.settled_bytes()  # The plan is not to count what the tiles have freed.
    return measurement
