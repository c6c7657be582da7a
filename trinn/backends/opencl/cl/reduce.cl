// Reductions over any axes. A team of `lanes` threads, a power of two, shares each output.
//
// ELEMENT is the input's type, TOTAL the running result's and RESULT the output's. IDENTITY starts a
// total. Either COMBINE merges two totals, or BEATS compares two elements and the result is a position.

#if HALF
#define READ_ELEMENT READ_REAL
#define WRITE_RESULT WRITE_REAL
#else
#define READ_ELEMENT(pointer) (*(pointer))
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

// The lanes of a team are `spacing` threads apart, so that neighbouring threads read neighbouring
// elements whether or not the innermost axis is reduced.
KERNEL reduce(Shape kept, Shape reduced, int lanes, int spacing, int divisor,
              INPUT(ELEMENT, x), Strides kept_strides, Strides reduced_strides, OUTPUT(RESULT, y)) {
    local Total totals[THREADS];
    const int thread = get_local_id(0);
    const int lane = thread / spacing % lanes;
    const int team = spacing == 1 ? thread / lanes : thread % spacing;
    const int output = get_group_id(0) * (THREADS / lanes) + team;
    const int length = output < kept.count ? reduced.count : 0;
    SEEK(x);
    SEEK(y);
    x += offset_of(locate(output, kept), kept_strides);

    Total total = {IDENTITY, INT_MAX};
    for (int index = lane; index < length; index += lanes) {
        const int offset = reduced.rank == 1 ? index * reduced_strides.s0
                                             : offset_of(locate(index, reduced), reduced_strides);
        const Total element = {READ_ELEMENT(x + offset), index};
        total = merge(total, element);
    }

    totals[thread] = total;
    for (int reach = lanes / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < reach) totals[thread] = merge(totals[thread], totals[thread + reach * spacing]);
    }
    if (lane == 0 && output < kept.count) {
#ifdef BEATS
        y[output] = totals[thread].index;
#else
        WRITE_RESULT(divisor == 1 ? totals[thread].value : (MEAN)totals[thread].value / divisor, y + output);
#endif
    }
}
