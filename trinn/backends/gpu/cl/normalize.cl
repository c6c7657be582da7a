// Layer and RMS normalisation, with an epilogue. LANES is the size of a team that takes its row in one turn,
// or else 0.

// Of `count` numbers: the sums of their distances from `centre`, and of the squares of those. Plain squares
// would cancel where the mean is large, so a thread's centre follows the mean of what it has read.
typedef struct {
    float count;
    float centre;
    float sum;
    float squares;
} Moments;

HELPER Moments about(float centre, Moments moments) {
    const float shift = moments.centre - centre;
    const float sum = moments.sum + moments.count * shift;
    const Moments moved = {moments.count, centre, sum, moments.squares + shift * (moments.sum + sum)};
    return moved;
}

typedef struct {
    ulong x_offset;
    ulong scale_offset;
    ulong shift_offset;
    int x_pitch;
    int count;
    int width;
    int lanes;
    int center;
    float epsilon;
} Rows;

KERNEL normalize_rows(Rows rows, global const real *x, global const real *scale, global const real *shift,
                      EPILOGUE_PARAMETERS) {
    local float totals[THREADS];
    local float square_totals[THREADS];
    const int lanes = LANES ? LANES : rows.lanes;
    const int lane = get_local_id(0) & (lanes - 1);
    const int row = (int)get_global_id(0) / lanes;
    const int length = row < rows.count ? rows.width : 0;
    FIND_BESIDE_RESULT(const real, x);
    SEEK_BY(rows, x);
    SEEK_BY(rows, scale);
    SEEK_BY(rows, shift);
    await_inputs(rows.count <= FEW_ROWS);
    x += row * rows.x_pitch;

    // Numbers are taken about the row's first, or rounding a large mean would drown the deviations.
    const float origin = load_quad(x, rows.center ? min(length, 4) : 0).x;
    float4 held[HELD];
#if LANES
    RealQuad scales[HELD], shifts[HELD];  // they are on their way while the team adds up
    float4 sums = 0, squares = 0;
    FOR_EACH_QUAD(i, column, 0) {
        held[i] = load_quad(x + column, length - column);
        scales[i] = *(global const RealQuad *)(scale + min(column, rows.width - 4));
        shifts[i] = *(global const RealQuad *)(shift + min(column, rows.width - 4));
    }
    FOR_EACH_QUAD(i, column, 0) sums += held[i] = column < length ? held[i] - origin : 0;
    const float mean = CENTER ? across_team(sum_of(sums), false, lanes, totals) / rows.width : 0;
    FOR_EACH_QUAD(i, column, 0) {
        held[i] -= mean;
        if (column < length) squares += held[i] * held[i];
    }
    const float factor =
        rsqrt(across_team(sum_of(squares), false, lanes, square_totals) / rows.width + rows.epsilon);
    FOR_EACH_QUAD(i, column, 0) {
        const float4 result = held[i] * factor * widen_quad(scales[i]) + widen_quad(shifts[i]);
        finish(result, row, column, length - column, EPILOGUE_ARGUMENTS);
    }
#else
    Moments own = {0, 0, 0, 0};
    for (int start = 0; start < length; start += TURN) {
        FOR_EACH_QUAD(i, column, start) held[i] = load_quad(x + column, length - column) - origin;
        float4 sums = 0, squares = 0;
        int added = 0;
        FOR_EACH_QUAD(i, column, start) {
            sums += first_of(held[i], length - column, 0);
            added += clamp(length - column, 0, 4);
        }
        const float count = own.count + added;
        if (rows.center && added) own = about((own.count * own.centre + sum_of(sums)) / count, own);

        sums = 0;
        FOR_EACH_QUAD(i, column, start) {
            const float4 distances = first_of(held[i] - own.centre, length - column, 0);
            sums += distances;
            squares += distances * distances;
        }
        own.count = count;
        own.sum += sum_of(sums);
        own.squares += sum_of(squares);
    }
    const float total = across_team(own.count * own.centre + own.sum, false, lanes, totals);
    if (rows.center) own = about(total / rows.width, own);
    const float variance = across_team(own.squares, false, lanes, square_totals) / rows.width;
    const float factor = rsqrt(MAXIMUM(variance, 0.0f) + rows.epsilon);  // rounding may leave it negative

    for (int start = last_turn(length, TURN); start >= 0; start -= TURN) {
        if (start + TURN < length) {
            FOR_EACH_QUAD(i, column, start) held[i] = load_quad(x + column, length - column) - origin;
        }
        FOR_EACH_QUAD(i, column, start) {
            const int count = length - column;
            const float4 scaled = (held[i] - own.centre) * factor * load_quad(scale + column, count);
            finish(scaled + load_quad(shift + column, count), row, column, count, EPILOGUE_ARGUMENTS);
        }
    }
#endif
}
