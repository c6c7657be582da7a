// A scalar expression at every position of its broadcast operands. A thread has TURNS quads, of rows that
// have `width` elements, in at most RANK axes. RESULT is the output's storage type. If the expression DIVIDES
// integers, the complaint is of a divisor of 0, and otherwise of a result that float16 cannot hold.

#define OPERAND_FIELDS(type, name, widen) ulong name##_offset; Strides name##_strides;
#define LITERAL_FIELD(type, name) type name;

typedef struct {
    Shape shape;
    int width;
    int complaint;
    ulong y_offset;
    Strides y_strides;
    OPERANDS(OPERAND_FIELDS)
    LITERALS(LITERAL_FIELD)
} Walk;

#define OPERAND_PARAMETER(type, name, widen) , global const type *name
#define SEEK_OPERAND(type, name, widen)   \
    FIND_BESIDE_RESULT(const type, name); \
    SEEK_BY(walk, name);                  \
    QUAD_OF(type) name##_quads[TURNS];
#if WHOLE_QUADS
#define FETCH_QUAD(type, start, step) \
    ((step) ? *(global const QUAD_OF(type) *)(start) : (QUAD_OF(type))(*(start)))
#else
#define FETCH_QUAD(type, start, step) FETCH(type, start, step, counts[turn])
#endif
#define FETCH_OPERAND(type, name, widen) \
    name##_quads[turn] =                 \
        FETCH_QUAD(type, name + offset_of(position, walk.name##_strides), walk.name##_strides.s0);
#define LITERAL_ARGUMENT(type, name) , walk.name
#define LANE_x(type, name, widen) , widen(name##_quads[turn].x)
#define LANE_y(type, name, widen) , widen(name##_quads[turn].y)
#define LANE_z(type, name, widen) , widen(name##_quads[turn].z)
#define LANE_w(type, name, widen) , widen(name##_quads[turn].w)
#define ARGUMENTS(lane) 0 OPERANDS(LANE_##lane) LITERALS(LITERAL_ARGUMENT)
#define EVALUATE(lane) expression(ARGUMENTS(lane))
#define FAILS(lane, number) (number < count && divides_by_zero(ARGUMENTS(lane)))

KERNEL map(Walk walk, global Report *report, global RESULT *y OPERANDS(OPERAND_PARAMETER)) {
    const int first = get_group_id(0) * (TURNS * THREADS) + get_local_id(0);
    if (first >= walk.shape.count) return;
    OPERANDS(SEEK_OPERAND)
    SEEK_BY(walk, y);

    int places[TURNS], counts[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        Position position =
            locate_within(min(first + turn * THREADS, walk.shape.count - 1), walk.shape, RANK);
        position.s0 *= 4;
        counts[turn] = WHOLE_OR(walk.width - position.s0);
        places[turn] = offset_of(position, walk.y_strides);
        OPERANDS(FETCH_OPERAND)
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        if (first + turn * THREADS >= walk.shape.count) return;
        const int count = counts[turn];
#if DIVIDES
        if (FAILS(x, 0) || FAILS(y, 1) || FAILS(z, 2) || FAILS(w, 3)) complain(0, report, walk.complaint);
#endif
#if HALF
        const float4 results = (float4)(EVALUATE(x), EVALUATE(y), EVALUATE(z), EVALUATE(w));
        store_quad(results, y + places[turn], count);
        check_range(largest_finite(0, results), count, report, DIVIDES ? 0 : walk.complaint);
#else
        const QUAD_OF(RESULT) results = (QUAD_OF(RESULT))(EVALUATE(x), EVALUATE(y), EVALUATE(z), EVALUATE(w));
        PUT(RESULT, results, y + places[turn], count);
#endif
    }
}
