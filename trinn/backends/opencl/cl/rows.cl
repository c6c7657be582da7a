// What softmax and normalisation along the last axis share. A team of `lanes` neighbouring threads, a
// power of two, shares a row, a quad at a time. Later passes find the row in the cache.

// Where that costs no checks, a thread takes several quads in a turn, so that their loads overlap.
// The later ones may start past `length`.
#define QUADS_AT_ONCE (WHOLE_QUADS ? 4 : 1)
#define FIRST_COLUMN (4 * (get_local_id(0) & (lanes - 1)))
#define FOR_EACH_QUAD(column)                                                          \
    for (int first = FIRST_COLUMN; first < length; first += 4 * lanes * QUADS_AT_ONCE) \
        _Pragma("unroll")                                                              \
        for (int i = 0, column = first; i < QUADS_AT_ONCE; i++, column += 4 * lanes)

// The largest of the team's quads' elements, or their sum. Every thread of the group must call it.
HELPER float across_team(float4 quad, bool largest, int lanes, local float *shared) {
    const int thread = get_local_id(0);
    const int lane = thread & (lanes - 1);
    const float2 pair = largest ? fmax(quad.lo, quad.hi) : quad.lo + quad.hi;
    float own = largest ? fmax(pair.x, pair.y) : pair.x + pair.y;
#if PTX && THREADS >= 32
    if (lanes <= 32) {
        for (int reach = lanes / 2; reach > 0; reach /= 2) {
            const float other = from_neighbour(own, reach);
            own = largest ? fmax(own, other) : own + other;
        }
        return own;
    }
#endif
    shared[thread] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = lanes / 2; reach > 0; reach /= 2) {
        if (lane < reach) {
            const float other = shared[thread + reach];
            shared[thread] = largest ? fmax(shared[thread], other) : shared[thread] + other;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    return shared[thread - lane];
}
