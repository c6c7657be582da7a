// Softmax and normalisation along the last axis. A team of `lanes` neighbouring threads, a power of
// two, shares a row, a quad at a time. Later passes find the row in the cache.

#define FOR_EACH_QUAD(column) \
    for (int column = 4 * (get_local_id(0) & (lanes - 1)); column < length; column += 4 * lanes)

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

HELPER float4 load_scores(global const real *x, float scale, global const real *mask, int mask_step,
                          int column, int length) {
    const int count = length - column;
    float4 scores = load_quad(x + column, count) * scale;
    if (mask) scores += load_quad_or(0, mask + column * mask_step, mask_step, count);
    return (int4)(0, 1, 2, 3) < count ? scores : -INFINITY;
}

// Of `x * scale + mask`, where the mask may be null. `y` may be `x` itself.
KERNEL softmax(Shape rows, int width, int lanes, int is_log, float scale,
               TENSOR(const real, x), int x_pitch, TENSOR(real, y), int y_pitch,
               INPUT(real, mask), Strides mask_strides, int mask_step) {
    local float peaks[THREADS];
    local float totals[THREADS];
    const int row = get_global_id(0) / lanes;
    const int length = row < rows.count ? width : 0;
    SEEK(x);
    SEEK(y);
    x += row * x_pitch;
    y += row * y_pitch;
    if (mask) {
        SEEK(mask);
        mask += offset_of(locate(row, rows), mask_strides);
    }

    float4 largest = -INFINITY;
    FOR_EACH_QUAD(column) largest = fmax(largest, load_scores(x, scale, mask, mask_step, column, length));
    const float peak = across_team(largest, true, lanes, peaks);

    float4 sums = 0;
    FOR_EACH_QUAD(column) sums += exp(load_scores(x, scale, mask, mask_step, column, length) - peak);
    const float total = across_team(sums, false, lanes, totals);

    const float factor = is_log ? log(total) : 1 / total;
    FOR_EACH_QUAD(column) {
        const float4 shifted = load_scores(x, scale, mask, mask_step, column, length) - peak;
        store_quad(is_log ? shifted - factor : exp(shifted) * factor, y + column, length - column);
    }
}

// The mean comes first, in a pass of its own: a sum of plain squares would cancel where it is large.
KERNEL normalize_rows(int rows, int width, int lanes, int center, float epsilon,
                      INPUT(real, x), int x_pitch, OUTPUT(real, y), int y_pitch,
                      INPUT(real, scale), INPUT(real, bias)) {
    local float totals[THREADS];
    local float square_totals[THREADS];
    const int row = get_global_id(0) / lanes;
    const int length = row < rows ? width : 0;
    SEEK(x);
    SEEK(y);
    SEEK(scale);
    SEEK(bias);
    x += row * x_pitch;
    y += row * y_pitch;

    float4 sums = 0;
    FOR_EACH_QUAD(column) sums += load_quad(x + column, length - column);
    const float total = across_team(sums, false, lanes, totals);
    const float mean = center ? total / width : 0;

    float4 squares = 0;
    FOR_EACH_QUAD(column) {
        const float4 deviations = load_quad_or(mean, x + column, 1, length - column) - mean;
        squares += deviations * deviations;
    }
    const float factor = rsqrt(across_team(squares, false, lanes, square_totals) / width + epsilon);

    FOR_EACH_QUAD(column) {
        const int count = length - column;
        const float4 normal = (load_quad(x + column, count) - mean) * factor;
        const float4 result = normal * load_quad(scale + column, count) + load_quad(bias + column, count);
        store_quad(result, y + column, count);
    }
}
