"""The memory of a fused step: only some values exist, and each is freed after its last use."""

from collections import Counter, defaultdict

from ...capture import Contents, History, Node, Stay
from ...results.records import BACKWARD, FORWARD, OPTIMIZER
from .graph import Buffer, Kernel, Value


def fused_history(
    eager: History,
    kernels: list[Kernel],
    buffers: list[Buffer],
    outputs: list[tuple[Contents, int]],
) -> History:
    """It has a mark for each kernel. `outputs` are those that need a gradient, with their bytes.

    A backward graph takes a whole gradient for each output, even one of zeros for unused logits.
    """
    positions = [*(kernel.position for kernel in kernels), eager.clock]
    replaced = {buffer.storage.contents for buffer in buffers if buffer.is_temporary}
    stays = [stay for stay in eager.stays if stay.contents not in replaced]
    keepers = _keepers(kernels)
    last_backward = max((k.time for k in kernels if k.place.phase == BACKWARD), default=0)
    for buffer, (start, stop) in _lifetimes(kernels, buffers).items():
        contents = buffer.storage.contents
        released = min(max(last_backward + 1, start), stop) if buffer in keepers else start
        for begin, end, is_saved in ((start, released, True), (released, stop, False)):
            stays.append(Stay(contents, buffer.size, positions[begin], positions[end], is_saved))
    if backward := [kernel for kernel in kernels if kernel.place.phase == BACKWARD]:
        first_product = next((kernel for kernel in backward if not kernel.can_fuse), backward[-1])
        for contents, size in outputs:
            stays.append(Stay(contents, size, backward[0].position, first_product.position))
    return History([eager.marks[position] for position in positions[:-1]], stays, eager.clock)


def _lifetimes(kernels: list[Kernel], buffers: list[Buffer]) -> dict[Buffer, tuple[int, int]]:
    last_uses, lives = _last_uses(kernels), {}
    for buffer in (buffer for buffer in buffers if buffer.is_temporary):
        if values := [value for value in buffer.values if value.in_memory and value.maker]:
            stop = max(last_uses[value] for value in values) + 1
            if any(value.escapes for value in values):
                stop = max(stop, len(kernels) if buffer.freed is None else buffer.freed)
            lives[buffer] = min(value.maker.time for value in values if value.maker), stop
    _write_over_inputs(kernels, lives)
    return lives


def _last_uses(kernels: list[Kernel]) -> dict[Value, int]:
    """An operator whose result stays in registers runs as late as the one that writes."""
    found: dict[Value, int] = defaultdict(int)
    for kernel in reversed(kernels):
        results = [write.value for write in kernel.writes]
        runs = max([kernel.time, *(found[value] for value in results if not value.in_memory)])
        for value in (*results, *(read.value for read in kernel.reads)):
            found[value] = max(found[value], runs)
    return found


def _write_over_inputs(kernels: list[Kernel], lives: dict[Buffer, tuple[int, int]]) -> None:
    """A fused kernel puts its result in an input of the same size that nothing else needs."""
    ending = defaultdict(list)
    for buffer, (start, stop) in lives.items():
        if start < stop - 1:
            ending[stop - 1, buffer.size].append(buffer)
    for buffer, (start, _) in list(lives.items()):
        if kernels[start].can_fuse and (spent := ending[start, buffer.size]):
            reused = spent.pop()
            lives[reused] = lives[reused][0], start


def saved_bytes(kernels: list[Kernel]) -> Counter[Node]:
    found: Counter[Node] = Counter()
    for buffer, node in _keepers(kernels).items():
        found[node] += buffer.size
    return found


def _keepers(kernels: list[Kernel]) -> dict[Buffer, Node]:
    """The first module that keeps each buffer, which is the last to read it in backward."""
    kernels = [kernel for kernel in kernels if kernel.place.phase != OPTIMIZER]
    first_backward = next((k.time for k in kernels if k.place.phase != FORWARD), len(kernels))
    return {
        buffer: kernel.place.node
        for kernel in kernels[first_backward:]
        for read in kernel.reads
        if (buffer := read.value.buffer).first_seen < first_backward
        and not buffer.storage.is_weight
        and (read.value.maker is None or read.value.maker.time < first_backward)
    }
