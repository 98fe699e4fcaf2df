"""Run a task on several blocks at once, with a result for each worker."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from preval._runtime.progress import Progress
from preval._sources.blocks import MAX_BLOCKS_PER_TASK, Item, Merge, Result
from preval._utils.arrays import split_range
from preval.backend import Backend

# Up to this many workers divide the memory of one block. Smaller blocks would wait for the GIL.
_MAX_BLOCK_DIVISOR = 4


def shorten_blocks(size: int, length: int, worker_count: int) -> int:
    """Return a block length that divides ``size`` vectors evenly among the workers."""
    block_count = -(-size * min(worker_count, _MAX_BLOCK_DIVISOR) // length)
    if block_count > worker_count:
        block_count += -block_count % worker_count
    return -(-size // block_count)


def reduce_in_parallel(
    task: Callable[[Sequence[Item]], Result],
    merge: Merge[Result],
    items: Sequence[Item],
    backend: Backend,
    progress: Progress,
) -> Result:
    """Give each worker consecutive items, and merge in order, so that the result is repeatable."""

    def run_round(round_items: Sequence[Item]) -> list[Result]:
        return backend.map_chunks(
            lambda start, stop: task(round_items[start:stop]), len(round_items)
        )

    def iterate_results() -> Iterator[Result]:
        round_length = MAX_BLOCKS_PER_TASK * backend.count_workers()
        for span in progress.track([*split_range(len(items), round_length)]):
            yield from run_round(items[span])

    return reduce(merge, iterate_results())
