"""What a step does with each block: skip its gradient, recompute it, or keep its activations."""

from dataclasses import dataclass

# Block inputs are all stored while together they are no larger than so many tiles, which is
# about what one tile's backward pass holds beside them.
_STORED_TILES = 48


@dataclass(frozen=True)
class Plan:
    """How to run a step. All plans give the same gradients, to rounding.

    A plan that recomputes still keeps the activations of the top `keep_blocks` blocks.
    Two fields are for the caller, who divides a batch by rows. No part is to have more than
    `part_tokens` positions, and one of up to `keep_tokens` need not be recomputed after all.
    """

    recompute: bool
    tile_tokens: int
    part_tokens: int | None = None
    inputs_on_disk: bool = False
    keep_tokens: int = 0
    keep_blocks: int = 0


@dataclass(frozen=True)
class Schedule:
    """What one step does with each block.

    Blocks below `first` are frozen, and those from `lowest_kept` up keep their activations.
    The blocks between are recomputed from their inputs. The peak comes at the top, when all of
    those inputs wait in memory. To lower it, `rebuilt` blocks above the first do not store theirs.
    They are computed again late in the backward pass, when the memory is free again.
    """

    first: int
    lowest_kept: int
    rebuilt: int = 0

    @classmethod
    def of(cls, plan: Plan, first: int, depth: int, positions: int) -> "Schedule":
        """Apply `plan` to a model of `depth` blocks, and a batch of so many `positions`."""
        if not plan.recompute:
            return cls(first, first)
        if plan.keep_blocks or plan.inputs_on_disk:
            return cls(first, max(first, depth - plan.keep_blocks))
        return cls.lean(first, depth, positions / plan.tile_tokens)

    @classmethod
    def lean(cls, first: int, depth: int, tiles: float) -> "Schedule":
        """Recompute all trained blocks, for a batch of so many `tiles`.

        Fewer than a third of the inputs are rebuilt, which adds up to a tenth to the arithmetic.
        """
        count = depth - first
        excess = count - int(_STORED_TILES / tiles)
        return cls(first, depth, max(0, min(excess, (count - 1) // 3)))

    @property
    def recomputed(self) -> range:
        return range(self.first, self.lowest_kept)

    @property
    def rebuilt_blocks(self) -> range:
        return self.recomputed[1 : 1 + self.rebuilt]

    @property
    def stored(self) -> list[int]:
        """The blocks whose input the forward pass stores."""
        return [index for index in self.recomputed if index not in self.rebuilt_blocks]
