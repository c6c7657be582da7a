// Reductions over any axes. The innermost axis of `x`, of `width`, is read a quad at a time. If it is kept,
// a team of `lanes` threads, a power of two, shares a quad of outputs, and otherwise a single output.
//
// ELEMENT is how the input is stored and WIDEN reads it. TOTAL is the running result's type, and RESULT the
// output's. IDENTITY starts a total. Either COMBINE merges two totals, or BEATS compares two elements and
// the result is a position. A thread loads TURNS quads at once. More than one promises that all are whole and
// aligned, and that the reduced axes merge into one.

#if HALF
#define WRITE_RESULT WRITE_REAL
#else
#define WRITE_RESULT(value, pointer) (*(pointer) = (value))
#endif

#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define IS_LARGER(a, b) ((a) > (b) || ((a) != (a) && (b) == (b)))
#define IS_SMALLER(a, b) ((a) < (b) || ((a) != (a) && (b) == (b)))

typedef struct {
    TOTAL value;
    int index;
} Total;

HELPER Total merge(Total a, Total b) {
#ifdef BEATS
    return BEATS(b.value, a.value) || (!BEATS(a.value, b.value) && b.index < a.index) ? b : a;
#else
    a.value = COMBINE(a.value, b.value);
    return a;
#endif
}

// The innermost axis of `kept` or of `reduced` counts quads, and its stride is that from quad to quad.
// With several slices, each team takes only every so many of its turns, and `y` has outputs for each.
typedef struct {
    ulong x_offset;
    ulong y_offset;
    Shape kept;
    Shape reduced;
    Strides kept_strides;
    Strides reduced_strides;
    Strides y_strides;
    int keeps_rows;
    int width;
    int step;
    int lanes;
    int slices;
    int outputs;
    int divisor;
} Reduction;

KERNEL reduce(Reduction walk, global const ELEMENT *x, global RESULT *y) {
    local Total shared[4][THREADS];
    const bool keeps_rows = walk.keeps_rows;
    const int lanes = walk.lanes, teams = THREADS / lanes;
    // Neighbouring threads read neighbouring quads, whether those belong to one team or to several.
    const int thread = get_local_id(0), spacing = keeps_rows ? teams : 1;
    const int lane = thread / spacing % lanes;
    const int slice = get_group_id(0) % walk.slices;
    const int team = get_group_id(0) / walk.slices * teams + (keeps_rows ? thread % teams : thread / lanes);
    const Position place = locate(team, walk.kept);
    const int length = team < walk.kept.count ? walk.reduced.count : 0;
    FIND_BESIDE_RESULT(const ELEMENT, x);
    SEEK_BY(walk, x);
    SEEK_BY(walk, y);
    x += offset_of(place, walk.kept_strides);
    y += offset_of(place, walk.y_strides) + slice * walk.outputs;

    const Total nothing = {IDENTITY, INT_MAX};
    Total totals[4] = {nothing, nothing, nothing, nothing};
    const int stride = lanes * walk.slices;
    for (int first = slice * lanes + lane; first < length; first += TURNS * stride) {
        QUAD_OF(ELEMENT) quads[TURNS];
        int counts[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int index = min(first + turn * stride, length - 1);
            const Position position =
                TURNS > 1 || walk.reduced.rank == 1 ? (Position)(index, 0, 0, 0, 0, 0, 0, 0)
                    : locate(index, walk.reduced);
            global const ELEMENT *start = x + offset_of(position, walk.reduced_strides);
            counts[turn] = TURNS > 1 ? 4 : walk.width - 4 * (keeps_rows ? place.s0 : position.s0);
            quads[turn] = TURNS > 1 ? *(global const QUAD_OF(ELEMENT) *)start
                                    : FETCH(ELEMENT, start, walk.step, counts[turn]);
        }
#pragma unroll
        for (int turn = 0, index = first; turn < TURNS; turn++, index += stride) {
            const ELEMENT elements[4] = {quads[turn].x, quads[turn].y, quads[turn].z, quads[turn].w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Total element = {WIDEN(elements[i]), keeps_rows ? index : 4 * index + i};
                if (index < length && i < counts[turn]) totals[i] = merge(totals[i], element);
            }
        }
    }
    if (!keeps_rows) totals[0] = merge(merge(totals[0], totals[1]), merge(totals[2], totals[3]));

    const int results = keeps_rows ? 4 : 1;
#pragma unroll
    for (int i = 0; i < 4; i++) shared[i][thread] = totals[i];
    for (int reach = lanes / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < reach) {
            for (int i = 0; i < results; i++)
                shared[i][thread] = merge(shared[i][thread], shared[i][thread + reach * spacing]);
        }
    }
    if (lane != 0 || team >= walk.kept.count) return;
    for (int i = 0; i < (keeps_rows ? min(walk.width - 4 * place.s0, 4) : 1); i++) {
        const Total total = shared[i][thread];
#ifdef BEATS
        y[i] = total.index;
#else
        WRITE_RESULT(walk.divisor == 1 ? total.value : (MEAN)total.value / walk.divisor, y + i);
#endif
    }
}
