"""The loop that CPU workers run, in native code, without the GIL and without locks.

A launched task occupies a seat on a board of 64-bit words that the event loop and the workers share.
Its calls open one after another. A worker takes a ticket for the open call, then a tile, and whoever
finishes a call's last tile opens the next call, or the tasks that were waiting for this one.

The board also holds the order. Each task has a rank, and between two tiles a worker moves to a task that
outranks its own. So an urgent request waits for one tile, however long the tasks that it overtakes.

A seat's ticket counters never restart, even for a new task. So a worker that has slept through a
seat's reuse cannot take a stale ticket, and one that holds a ticket knows that the task is alive.

Every access to the board here is one of `atomics`, so all threads see them in one order, on Arm too. Tensors
and arguments are plain memory. The comments that begin "Order:" say which atomic hands them on.
"""

from __future__ import annotations

from trinn.backends.cpu.atomics import add, call, load, lowest_bit, relax, swap, swap_if
from trinn.backends.cpu.clock import IS_WINDOWS
from trinn.backends.cpu.native import Native
from trinn.backends.cpu.staging import inline

WORD, LINE, BITS = 8, 64, 64

# The board's header. ACQUIRE, RELEASE, SEND and READ_CLOCK are the addresses of C functions. STARTED is the
# address of SET_WORDS words, with a bit for each seat whose task has stopped waiting and has not finished.
WORKERS, WORKER_COUNT, SEATS, SEAT_BYTES, ACQUIRE, RELEASE, SEND, DOORBELL = range(0, LINE, WORD)
STARTED, SET_WORDS, READ_CLOCK, CLOCK, STOPPING = range(LINE, LINE + 5 * WORD, WORD)
# UPSETS counts whatever may change a worker's choice: a task that starts, a new rank, the order to stop.
UPSETS, OUTSTANDING, LAUNCHES = range(2 * LINE, 2 * LINE + 3 * WORD, WORD)
HEADER_BYTES = 3 * LINE

# A worker: one line.
LOCK, ASLEEP, SCRATCH = range(0, 3 * WORD, WORD)

# A seat. Its first line changes with every tile, its second with every call, and its third has the rank.
TICKETS_TAKEN, TICKETS_ISSUED, TILES_DONE, HANDS = range(0, 4 * WORD, WORD)
CALL, STATE, BLOCKERS, REPORT, SKIP, FAULT, FAULTY_CALL = range(LINE, LINE + 7 * WORD, WORD)
LEVEL, TURN, ORDER, INDEX = range(2 * LINE, 2 * LINE + 4 * WORD, WORD)
# Then a line per worker that counts the tiles taken from its share, and the set of seats that wait.
SHARES = 3 * LINE
RUNNING, FINISHING, ENDED = range(3)
LAST_LEVEL = (1 << 63) - 1

# A row of a task's table. A row with no tiles ends it. TIMES is 0, or under tracing the address of a
# line for each worker, with two readings of the clock: when it began this call, and last ended a tile.
KERNEL, ARGUMENTS, TILES, TIMES, ROW_BYTES = range(0, 5 * WORD, WORD)
BEGAN, ENDED_TILE = 0, 2 * WORD

SPINS = 1500
"""Looks for work before sleeping: about 50 µs, since the event loop needs a core too."""

MOST_PATIENCE = 8
"""While a task runs, many workers look up to so many times longer, since each call waits for the slowest."""


@inline
def seat_at(board: int, index: int) -> int:
    return int(load(board + SEATS) + index * load(board + SEAT_BYTES))


@inline
def followers(board: int, seat: int) -> int:
    return int(seat + SHARES + load(board + WORKER_COUNT) * LINE)


@inline
def change_member(members: int, index: int, change: int) -> None:
    """Add a seat that is not in a set of seats, with a `change` of 1, or remove one that is, with -1."""
    add(members + index // BITS * WORD, change << index % BITS)


@inline
def wake(board: int, count: int) -> None:
    for index in range(load(board + WORKER_COUNT)):
        worker = load(board + WORKERS) + index * LINE
        if count > 0 and load(worker + ASLEEP) and swap(worker + ASLEEP, 0):
            call(load(board + RELEASE), load(worker + LOCK))
            count -= 1


@inline
def open_call(board: int, seat: int, hands_ready: int) -> None:
    tiles = load(load(seat + CALL) + TILES)
    for index in range(load(board + WORKER_COUNT)):
        swap(seat + SHARES + index * LINE, 0)
    # Order: whoever loads the new count sees the call, its empty shares, and what earlier calls wrote.
    # `sleep` sets its flag and then loads the count; here it is the other way round, so no wake is lost.
    add(seat + TICKETS_ISSUED, tiles)
    wake(board, tiles - hands_ready)


@inline
def unblock(board: int, seat: int) -> None:
    # Order: every leader and `launch` change this word, so the last of them sees what all the others wrote.
    if add(seat + BLOCKERS, -1) == 0:
        change_member(load(board + STARTED), load(seat + INDEX), 1)
        open_call(board, seat, 0)
        add(board + UPSETS, 1)


@inline
def release_followers(board: int, seat: int) -> None:
    """Unblock a task's followers. Taking the set by swaps releases each once, whoever else tries."""
    for word in range(load(board + SET_WORDS)):
        waiting = swap(followers(board, seat) + word * WORD, 0)
        while waiting:
            unblock(board, seat_at(board, word * BITS + lowest_bit(waiting)))
            waiting &= waiting - 1


@inline
def finish_task(board: int, seat: int) -> None:
    # `launch` adds a follower and then reads the state; here it is the other way round. So at least one
    # side sees the other.
    change_member(load(board + STARTED), load(seat + INDEX), -1)
    swap(seat + STATE, FINISHING)
    release_followers(board, seat)
    report = load(seat + REPORT) or load(seat + FAULT)
    # Order: this hands the results to `has_ended`, and from here on the seat may be another task's.
    # It comes before the count and the doorbell, so a loop that is woken finds every task that was counted.
    swap(seat + STATE, ENDED)
    if add(board + OUTSTANDING, -1) == 0 or report:
        call(load(board + SEND), load(board + DOORBELL), board, 1, 0)


@inline
def take_ticket(seat: int) -> bool:
    while True:
        taken = load(seat + TICKETS_TAKEN)
        if taken >= load(seat + TICKETS_ISSUED):
            return False
        if swap_if(seat + TICKETS_TAKEN, taken, taken + 1):
            return True


@inline
def take_tile(seat: int, tiles: int, me: int, workers: int) -> int:
    """Take a tile for a ticket, from the worker's own share while it lasts, which it wrote a layer ago.

    Then it takes from the others' shares. So on cores of unequal speed the quick ones do more tiles, and a
    call waits for a slow core only to end the one tile that it holds.
    """
    share = me
    while True:
        tile = tiles * share // workers + add(seat + SHARES + share * LINE, 1) - 1
        if tile < tiles * (share + 1) // workers:
            return int(tile)
        share = (share + 1) % workers


@inline
def read_clock(board: int, place: int) -> None:
    if IS_WINDOWS:
        call(load(board + READ_CLOCK), place)
    else:
        call(load(board + READ_CLOCK), load(board + CLOCK), place)


@inline
def run_tile(board: int, row: int, tile: int, me: int, scratch: int) -> int:
    """Run one tile of the call in `row`, and give its fault."""
    times = load(row + TIMES) and load(row + TIMES) + me * LINE
    if times and not load(times + BEGAN):
        read_clock(board, times + BEGAN)
    fault = call(load(row + KERNEL), load(row + ARGUMENTS), tile, scratch)
    if times:
        read_clock(board, times + ENDED_TILE)
    return int(fault)


@inline
def work_on(board: int, seat: int, me: int, scratch: int, upsets: int) -> None:
    """Run the task's tiles for as long as there is one to take, and UPSETS still equals `upsets`."""
    while take_ticket(seat):
        row, issued = load(seat + CALL), load(seat + TICKETS_ISSUED)
        if not load(seat + SKIP) and load(row + KERNEL):
            tile = take_tile(seat, load(row + TILES), me, load(board + WORKER_COUNT))
            fault = run_tile(board, row, tile, me, scratch)
            if fault and not swap(seat + SKIP, 1):
                swap(seat + FAULT, fault)
                swap(seat + FAULTY_CALL, row)
        # Order: each tile's results, times and fault come before this, so the last to add sees them all.
        if add(seat + TILES_DONE, 1) == issued:
            if load(seat + SKIP) or not load(row + ROW_BYTES + TILES):
                finish_task(board, seat)
                return
            swap(seat + CALL, row + ROW_BYTES)
            open_call(board, seat, 1)
        if load(board + UPSETS) != upsets:
            return


@inline
def choose(board: int) -> tuple[int, bool]:
    """The best task with a tile to take, or 0; and whether one of a lower level is between two calls.

    Within a level the fewest hands come before the turn. So all workers share a lone request, and each has
    its own when there are enough. A rank that changes midway costs only a poor choice, which UPSETS ends.
    """
    best, best_rank, lowest = 0, (LAST_LEVEL, 0, 0, 0), LAST_LEVEL
    for word in range(load(board + SET_WORDS)):
        started = load(load(board + STARTED) + word * WORD)
        while started:
            seat = seat_at(board, word * BITS + lowest_bit(started))
            started &= started - 1
            lowest = min(lowest, load(seat + LEVEL))
            if load(seat + TICKETS_TAKEN) < load(seat + TICKETS_ISSUED):
                its_rank = (load(seat + LEVEL), load(seat + HANDS), load(seat + TURN), load(seat + ORDER))
                if not best or its_rank < best_rank:
                    best, best_rank = seat, its_rank
    return best, lowest < best_rank[0]


@inline
def sleep(board: int, worker: int) -> None:
    swap(worker + ASLEEP, 1)
    # Work that came before the flag was set has woken no one. If a waker has cleared the flag
    # since, it also releases the lock, and that release must be consumed.
    if (choose(board)[0] or load(board + STOPPING)) and swap(worker + ASLEEP, 0):
        return
    call(load(board + ACQUIRE), load(worker + LOCK), 1)


@Native
def serve(board: int, me: int) -> int:
    """Run one worker until the board is stopped."""
    worker = load(board + WORKERS) + me * LINE
    idle, patience = 0, SPINS * min(max(load(board + WORKER_COUNT) // 2, 1), MOST_PATIENCE)
    while True:
        upsets = load(board + UPSETS)
        if load(board + STOPPING):
            return 0
        seat, is_outranked = choose(board)
        idle = 0 if seat else idle + 1
        if seat:  # if it is outranked, it gets one tile before the next look
            add(seat + HANDS, 1)
            work_on(board, seat, me, load(worker + SCRATCH), -1 if is_outranked else upsets)
            add(seat + HANDS, -1)
        elif idle < (patience if load(board + OUTSTANDING) else SPINS):
            relax()
        else:
            sleep(board, worker)
            idle = 0


@Native
def launch(board: int, index: int, first_row: int, report: int, leaders: int, leader_count: int) -> int:
    """Start a task in seat `index` once the tasks in the seats listed at `leaders` have finished.

    It comes last in the order until it is ranked.
    """
    seat = seat_at(board, index)
    swap(seat + INDEX, index)
    swap(seat + CALL, first_row)
    swap(seat + STATE, RUNNING)
    swap(seat + LEVEL, LAST_LEVEL)
    swap(seat + ORDER, add(board + LAUNCHES, 1))
    swap(seat + REPORT, report)
    swap(seat + SKIP, 0)
    swap(seat + FAULT, 0)
    add(board + OUTSTANDING, 1)
    swap(seat + BLOCKERS, leader_count + 1)
    for position in range(leader_count):
        leader = seat_at(board, load(leaders + position * WORD))
        change_member(followers(board, leader), index, 1)
        if load(leader + STATE) != RUNNING:
            release_followers(board, leader)
    unblock(board, seat)  # Order: this hands on the rows, arguments and inputs that the loop has written.
    return 0


@Native
def has_ended(seat: int) -> int:
    """Say whether the task has ended. If so, the caller's plain loads see all that its workers wrote."""
    return int(load(seat + STATE) == ENDED)


@Native
def rank(board: int, index: int, level: int, turn: int) -> int:
    seat = seat_at(board, index)
    swap(seat + TURN, turn)
    swap(seat + LEVEL, level)
    add(board + UPSETS, 1)
    return 0


@Native
def stop(board: int) -> int:
    swap(board + STOPPING, 1)
    add(board + UPSETS, 1)
    wake(board, load(board + WORKER_COUNT))
    return 0


@Native
def replay(board: int, row: int, scratch: int, faulty_call: int) -> int:
    """Run a task on the calling thread. Gives a fault, and then stores its row at `faulty_call`."""
    while load(row + TILES) and load(row + KERNEL):
        for tile in range(load(row + TILES)):
            fault = run_tile(board, row, tile, 0, scratch)
            if fault:
                swap(faulty_call, row)
                return fault
        row += ROW_BYTES
    return 0
