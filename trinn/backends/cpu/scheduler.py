"""The loop that CPU workers run, in native code, without the GIL and without locks.

A launched task occupies a slot on a board of 64-bit words that the event loop and the workers share.
Its calls open one after another. A worker takes a ticket for the open call, then a tile, and whoever
finishes a call's last tile opens the next call, or the tasks that were waiting for this one.

A slot's ticket counters never restart, even for a new task. So a worker that has slept through a
slot's reuse cannot take a stale ticket, and one that holds a ticket knows that the task is alive.
"""

from __future__ import annotations

from trinn.backends.cpu.atomics import add, call, load, relax, swap, swap_if
from trinn.backends.cpu.native import Native
from trinn.backends.cpu.staging import inline

WORD, LINE = 8, 64

# The board's header. ACQUIRE, RELEASE, SEND and READ_CLOCK are the addresses of C functions.
WORKERS, WORKER_COUNT, SLOTS, SLOT_BYTES, ACQUIRE, RELEASE, SEND, DOORBELL = range(0, LINE, WORD)
STOPPING, SLOTS_USED, OUTSTANDING, LAUNCHES, READ_CLOCK, CLOCK = range(LINE, LINE + 6 * WORD, WORD)
HEADER_BYTES = 2 * LINE

# A worker: one line.
LOCK, ASLEEP, SCRATCH = range(0, 3 * WORD, WORD)

# A slot. Its first line changes with every tile, and its second with every call at most.
TICKETS_TAKEN, TICKETS_ISSUED, TILES_DONE, HANDS = range(0, 4 * WORD, WORD)
CALL, STATE, ORDER, BLOCKERS, REPORT, SKIP, FAULT, FAULTY_CALL = range(LINE, 2 * LINE, WORD)
# Then a line per worker that counts the tiles taken from its share, and a word per slot that waits.
SHARES = 2 * LINE
RUNNING, FINISHING, ENDED = range(3)

# A row of a task's table. A row with no tiles ends it. TIMES is 0, or under tracing the address of a
# line for each worker, with two `timespec`s: when it began on this call, and when it last ended a tile.
KERNEL, ARGUMENTS, TILES, TIMES, ROW_BYTES = range(0, 5 * WORD, WORD)
BEGAN, ENDED_TILE = 0, 2 * WORD

SPINS = 1500
"""Looks for work before sleeping: about 50 µs, since the event loop needs a core too."""


@inline
def slot_at(board: int, index: int) -> int:
    return int(load(board + SLOTS) + index * load(board + SLOT_BYTES))


@inline
def follower_flag(board: int, slot: int, follower_index: int) -> int:
    return int(slot + SHARES + load(board + WORKER_COUNT) * LINE + follower_index * WORD)


@inline
def wake(board: int, count: int) -> None:
    for index in range(load(board + WORKER_COUNT)):
        worker = load(board + WORKERS) + index * LINE
        if count > 0 and load(worker + ASLEEP) and swap(worker + ASLEEP, 0):
            call(load(board + RELEASE), load(worker + LOCK))
            count -= 1


@inline
def open_call(board: int, slot: int, hands_ready: int) -> None:
    tiles = load(load(slot + CALL) + TILES)
    for index in range(load(board + WORKER_COUNT)):
        swap(slot + SHARES + index * LINE, 0)
    add(slot + TICKETS_ISSUED, tiles)
    wake(board, tiles - hands_ready)


@inline
def unblock(board: int, slot: int) -> None:
    if add(slot + BLOCKERS, -1) == 0:
        open_call(board, slot, 0)


@inline
def finish_task(board: int, slot: int) -> None:
    # `follow` sets a flag and then reads the state; here it is the other way round. So at least one
    # side sees the other, and the swap lets only one of them count it.
    swap(slot + STATE, FINISHING)
    for index in range(load(board + SLOTS_USED)):
        flag = follower_flag(board, slot, index)
        if load(flag) and swap(flag, 0):
            unblock(board, slot_at(board, index))
    report = load(slot + REPORT) or load(slot + FAULT)
    swap(slot + STATE, ENDED)  # from here on the slot may be another task's
    if add(board + OUTSTANDING, -1) == 0 or report:
        call(load(board + SEND), load(board + DOORBELL), board, 1, 0)


@inline
def take_ticket(slot: int) -> bool:
    while True:
        taken = load(slot + TICKETS_TAKEN)
        if taken >= load(slot + TICKETS_ISSUED):
            return False
        if swap_if(slot + TICKETS_TAKEN, taken, taken + 1):
            return True


@inline
def take_tile(slot: int, tiles: int, me: int, workers: int) -> int:
    """A tile for a ticket: from my own share while it lasts, so that I read what I wrote a layer ago."""
    share = me
    while True:
        tile = tiles * share // workers + add(slot + SHARES + share * LINE, 1) - 1
        if tile < tiles * (share + 1) // workers:
            return int(tile)
        share = (share + 1) % workers


@inline
def work_on(board: int, slot: int, me: int, scratch: int) -> None:
    """Run the task's tiles for as long as there is one to take."""
    while not load(board + STOPPING) and take_ticket(slot):
        row, issued = load(slot + CALL), load(slot + TICKETS_ISSUED)
        if not load(slot + SKIP) and load(row + KERNEL):
            tile = take_tile(slot, load(row + TILES), me, load(board + WORKER_COUNT))
            times = load(row + TIMES) and load(row + TIMES) + me * LINE
            if times and not load(times + BEGAN):
                call(load(board + READ_CLOCK), load(board + CLOCK), times + BEGAN)
            fault = call(load(row + KERNEL), load(row + ARGUMENTS), tile, scratch)
            if times:
                call(load(board + READ_CLOCK), load(board + CLOCK), times + ENDED_TILE)
            if fault and not swap(slot + SKIP, 1):
                swap(slot + FAULT, fault)
                swap(slot + FAULTY_CALL, row)
        if add(slot + TILES_DONE, 1) < issued:
            continue
        if load(slot + SKIP) or not load(row + ROW_BYTES + TILES):
            finish_task(board, slot)
            return
        swap(slot + CALL, row + ROW_BYTES)
        open_call(board, slot, 1)


@inline
def choose(board: int) -> int:
    """Of the tasks with a tile to take, the oldest with the fewest hands on it; or 0.

    So all workers share a lone request, and each has its own when there are enough.
    """
    best, best_rank = 0, (0, 0)
    for index in range(load(board + SLOTS_USED)):
        slot = slot_at(board, index)
        if load(slot + TICKETS_TAKEN) < load(slot + TICKETS_ISSUED):
            rank = (load(slot + HANDS), load(slot + ORDER))
            if not best or rank < best_rank:
                best, best_rank = slot, rank
    return best


@inline
def sleep(board: int, worker: int) -> None:
    swap(worker + ASLEEP, 1)
    # Work that came before the flag was set has woken no one. If a waker has cleared the flag
    # since, it also releases the lock, and that release must be consumed.
    if (choose(board) or load(board + STOPPING)) and swap(worker + ASLEEP, 0):
        return
    call(load(board + ACQUIRE), load(worker + LOCK), 1)


@Native
def serve(board: int, me: int) -> int:
    """A worker's whole life."""
    worker = load(board + WORKERS) + me * LINE
    idle = 0
    while not load(board + STOPPING):
        slot = choose(board)
        idle = 0 if slot else idle + 1
        if slot:
            add(slot + HANDS, 1)
            work_on(board, slot, me, load(worker + SCRATCH))
            add(slot + HANDS, -1)
        elif idle < SPINS:
            relax()
        else:
            sleep(board, worker)
            idle = 0
    return 0


@Native
def launch(board: int, index: int, first_row: int, report: int, leaders: int, leader_count: int) -> int:
    """Start a task in slot `index` once the tasks in the slots listed at `leaders` have finished."""
    slot = slot_at(board, index)
    swap(board + SLOTS_USED, max(load(board + SLOTS_USED), index + 1))
    swap(slot + CALL, first_row)
    swap(slot + STATE, RUNNING)
    swap(slot + ORDER, add(board + LAUNCHES, 1))
    swap(slot + REPORT, report)
    swap(slot + SKIP, 0)
    swap(slot + FAULT, 0)
    add(board + OUTSTANDING, 1)
    swap(slot + BLOCKERS, leader_count + 1)
    for position in range(leader_count):
        follow(board, slot_at(board, load(leaders + position * WORD)), index)
    unblock(board, slot)
    return 0


@inline
def follow(board: int, leader: int, index: int) -> None:
    flag = follower_flag(board, leader, index)
    swap(flag, 1)
    if load(leader + STATE) != RUNNING and swap(flag, 0):
        unblock(board, slot_at(board, index))


@Native
def stop(board: int) -> int:
    swap(board + STOPPING, 1)
    wake(board, load(board + WORKER_COUNT))
    return 0


@Native
def replay(row: int, scratch: int, faulty_call: int) -> int:
    """Run a task on the calling thread. Gives a fault, and then stores its row at `faulty_call`."""
    while load(row + TILES) and load(row + KERNEL):
        for tile in range(load(row + TILES)):
            fault = call(load(row + KERNEL), load(row + ARGUMENTS), tile, scratch)
            if fault:
                swap(faulty_call, row)
                return int(fault)
        row += ROW_BYTES
    return 0
