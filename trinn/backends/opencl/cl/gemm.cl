// Matrix products, and with WINDOWED convolutions, whose left matrix is read straight from the image:
// a row is an output pixel, and the depth runs over the window's taps and then the channels.
//
// A work-group computes TILE_ROWS by TILE_COLUMNS results, TILE_DEPTH terms at a time. A thread keeps
// ROW_QUADS by COLUMN_QUADS blocks of 4 by 4 in registers. Its blocks lie far apart, so that
// neighbouring threads read neighbouring quads. Local memory holds two stages: while one is multiplied,
// the next is on its way from global memory, so a stage costs one barrier.

#define THREADS_DOWN (TILE_ROWS / 4 / ROW_QUADS)
#define THREADS_ACROSS (TILE_COLUMNS / 4 / COLUMN_QUADS)

// How many rows of each matrix the group fetches at once, and how many times it does so in a stage.
#define A_ROWS_AT_ONCE (THREADS / (TILE_DEPTH / 4))
#define B_ROWS_AT_ONCE (THREADS / (TILE_COLUMNS / 4))
#define A_FETCHES (TILE_ROWS / A_ROWS_AT_ONCE)
#define B_FETCHES (TILE_DEPTH / B_ROWS_AT_ONCE)

// `a` is transposed on its way in. The spare quad spreads those writes over the memory banks.
#define A_TILE_PITCH (TILE_ROWS + 4)

typedef struct {
    float4 a[TILE_DEPTH][A_TILE_PITCH / 4];
    float4 b[TILE_DEPTH][TILE_COLUMNS / 4];
} Stage;

#if WINDOWED

typedef struct {
    int pitch;
    Divisor channels;
    Axis down;
    Axis across;
} Layout;

typedef struct {
    int image;
    int top;
    int left;
} Row;

HELPER Row find_row(int row, Layout layout) {
    Row found;
    found.left = window_start(take_digit(&row, layout.across.output), layout.across);
    found.top = window_start(take_digit(&row, layout.down.output), layout.down);
    found.image = row * layout.down.size;
    return found;
}

// Where a term of a row lies in the image, or -1 if it is padding or not before `end`.
HELPER int find_term(Row row, int term, int end, Layout layout) {
    const bool exists = term < end;
    const int channel = take_digit(&term, layout.channels);
    const int x = row.left + take_digit(&term, layout.across.taps) * layout.across.dilation;
    const int y = row.top + term * layout.down.dilation;
    const bool inside = exists && is_inside(y, layout.down) && is_inside(x, layout.across);
    return inside ? ((row.image + y) * layout.across.size + x) * layout.pitch + channel : -1;
}

HELPER float fetch_term(global const float *a, Row row, int term, int end, Layout layout) {
    const int offset = find_term(row, term, end, layout);
    return offset < 0 ? 0 : a[offset];
}

HELPER float4 fetch_terms(global const float *a, Row row, int term, int end, Layout layout) {
    if (HAS_PART(layout.channels.value % 4)) {  // the four terms may belong to different taps
        return (float4)(fetch_term(a, row, term, end, layout), fetch_term(a, row, term + 1, end, layout),
                        fetch_term(a, row, term + 2, end, layout), fetch_term(a, row, term + 3, end, layout));
    }
    const int offset = find_term(row, term, end, layout);
    return load_quad(a + offset, offset < 0 ? 0 : 4);
}

#else

typedef struct {
    int pitch;
} Layout;

typedef int Row;

HELPER Row find_row(int row, Layout layout) {
    return row * layout.pitch;
}

HELPER float4 fetch_terms(global const float *a, Row row, int term, int end, Layout layout) {
    return load_quad(a + row + term, end - term);
}

#endif

HELPER void multiply(local const Stage *stage, int down, int across, float4 sums[][COLUMN_QUADS]) {
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term++) {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            const float4 left = stage->a[term][down + i * THREADS_DOWN];
#pragma unroll
            for (int j = 0; j < COLUMN_QUADS; j++) {
                const float4 right = stage->b[term][across + j * THREADS_ACROSS];
                sums[4 * i + 0][j] += left.x * right;
                sums[4 * i + 1][j] += left.y * right;
                sums[4 * i + 2][j] += left.z * right;
                sums[4 * i + 3][j] += left.w * right;
            }
        }
    }
}

// The axes of `grid` are the tile's column, its row, its slice of the depth, and then the batch.
// `row_shifts` and `column_shifts` place each slice of each product in the result.
KERNEL gemm(Shape grid, int rows, int columns, int depth, int slice_depth,
            INPUT(float, a), Strides a_strides, Layout layout,
            INPUT(float, b), Strides b_strides, int b_pitch, int b_step,
            Strides row_shifts, Strides column_shifts, EPILOGUE_PARAMETERS) {
    local Stage stages[2];
    const Position tile = locate(get_group_id(0), grid);
    const int first_column = tile.s0 * TILE_COLUMNS;
    const int first_row = tile.s1 * TILE_ROWS;
    const int start = tile.s2 * slice_depth;
    const int end = min(start + slice_depth, depth);

    const uint thread = get_local_id(0);
    const int down = thread / THREADS_ACROSS;
    const int across = thread % THREADS_ACROSS;
    const int a_row = thread / (TILE_DEPTH / 4);
    const int a_term = thread % (TILE_DEPTH / 4) * 4;
    const int b_term = thread / (TILE_COLUMNS / 4);
    const int b_quad = thread % (TILE_COLUMNS / 4);
    const int b_column = first_column + 4 * b_quad;

    SEEK(a);
    SEEK(b);
    a += offset_of(tile, a_strides);
    b += offset_of(tile, b_strides) + b_column * b_step;

    // Rows past the end repeat the last one, and are never stored.
    Row a_rows[A_FETCHES];
#pragma unroll
    for (int i = 0; i < A_FETCHES; i++)
        a_rows[i] = find_row(min(first_row + a_row + i * A_ROWS_AT_ONCE, rows - 1), layout);

    float4 sums[4 * ROW_QUADS][COLUMN_QUADS];
#pragma unroll
    for (int i = 0; i < 4 * ROW_QUADS * COLUMN_QUADS; i++) sums[i / COLUMN_QUADS][i % COLUMN_QUADS] = 0;

    for (int next = start, filling = 0; next < end + TILE_DEPTH; next += TILE_DEPTH, filling ^= 1) {
        float4 a_fetched[A_FETCHES];
        float4 b_fetched[B_FETCHES];
#pragma unroll
        for (int i = 0; i < A_FETCHES; i++)
            a_fetched[i] = fetch_terms(a, a_rows[i], next + a_term, end, layout);
#pragma unroll
        for (int i = 0; i < B_FETCHES; i++) {
            const int term = next + b_term + i * B_ROWS_AT_ONCE;
            b_fetched[i] = load_quad_or(0, b + term * b_pitch, b_step, term < end ? columns - b_column : 0);
        }

        if (next > start) multiply(&stages[filling ^ 1], down, across, sums);

#pragma unroll
        for (int i = 0; i < A_FETCHES; i++) {
            local float *column = (local float *)stages[filling].a[a_term] + a_row + i * A_ROWS_AT_ONCE;
            column[0 * A_TILE_PITCH] = a_fetched[i].x;
            column[1 * A_TILE_PITCH] = a_fetched[i].y;
            column[2 * A_TILE_PITCH] = a_fetched[i].z;
            column[3 * A_TILE_PITCH] = a_fetched[i].w;
        }
#pragma unroll
        for (int i = 0; i < B_FETCHES; i++)
            stages[filling].b[b_term + i * B_ROWS_AT_ONCE][b_quad] = b_fetched[i];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // A block is stored only once all of it is computed, so that the epilogue's loads overlap.
#pragma unroll
    for (int block = 0; block < ROW_QUADS * COLUMN_QUADS; block++) {
        const int i = block / COLUMN_QUADS;
        const int j = block % COLUMN_QUADS;
        const int top = first_row + 4 * (down + i * THREADS_DOWN);
        const int left = first_column + 4 * (across + j * THREADS_ACROSS);
        const int row = top + offset_of(tile, row_shifts);
        const int column = left + offset_of(tile, column_shifts);
        int counts[4];
        float4 results[4];
#pragma unroll
        for (int line = 0; line < 4; line++) {
            counts[line] = top + line < rows ? columns - left : 0;
            results[line] =
                apply_epilogue(sums[4 * i + line][j], row + line, column, counts[line], EPILOGUE_ARGUMENTS);
        }
#pragma unroll
        for (int line = 0; line < 4; line++)
            store_result(results[line], row + line, column, counts[line], EPILOGUE_ARGUMENTS);
    }
}
