// Layer and RMS normalisation. The mean comes first, in a pass of its own: a sum of plain squares would
// cancel where it is large.

typedef struct {
    ulong x_offset;
    ulong y_offset;
    ulong scale_offset;
    ulong bias_offset;
    int complaint;
    int x_pitch;
    int y_pitch;
    int count;
    int width;
    int lanes;
    int center;
    float epsilon;
} Rows;

KERNEL normalize_rows(Rows rows, global const real *x, global real *y,
                      global const real *restrict scale, global const real *restrict bias,
                      global Report *report) {
    local float totals[THREADS];
    local float square_totals[THREADS];
    const int lanes = rows.lanes;
    const int row = (int)get_global_id(0) / lanes;
    const int length = row < rows.count ? rows.width : 0;
    FIND_BESIDE_RESULT(const real, x);
    SEEK_BY(rows, x);
    SEEK_BY(rows, y);
    SEEK_BY(rows, scale);
    SEEK_BY(rows, bias);
    x += row * rows.x_pitch;
    y += row * rows.y_pitch;

    float4 sums = 0;
    FOR_EACH_QUAD(column) sums += load_quad(x + column, length - column);
    const float total = across_team(sums, false, lanes, totals);
    const float mean = rows.center ? total / rows.width : 0;

    float4 squares = 0;
    FOR_EACH_QUAD(column) {
        const float4 deviations = load_quad(x + column, length - column) - mean;
        squares += (int4)(0, 1, 2, 3) < length - column ? deviations * deviations : 0;
    }
    const float factor = rsqrt(across_team(squares, false, lanes, square_totals) / rows.width + rows.epsilon);

    float4 largest = 0;
    FOR_EACH_QUAD(column) {
        const int count = length - column;
        const float4 normal = (load_quad(x + column, count) - mean) * factor;
        const float4 result = normal * load_quad(scale + column, count) + load_quad(bias + column, count);
        store_quad(result, y + column, count);
        largest = largest_finite(largest, result);
    }
    check_range(largest, 4, report, rows.complaint);
}
