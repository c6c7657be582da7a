// Softmax in three passes: the peak, the total, and the result.

HELPER float4 load_scores(global const real *x, float scale, global const real *mask, int mask_step,
                          int column, int length) {
    const int count = length - column;
    float4 scores = load_quad(x + column, count) * scale;
    if (mask) scores += load_spaced_quad(mask + column * mask_step, mask_step, count);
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
