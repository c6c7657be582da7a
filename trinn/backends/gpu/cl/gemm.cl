// Matrix products in portable OpenCL C.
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

HELPER void multiply(local const Stage *stage, int down, int across, float4 *sums) {
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term++) {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            const float4 left = stage->a[term][down + i * THREADS_DOWN];
#pragma unroll
            for (int j = 0; j < COLUMN_QUADS; j++) {
                const float4 right = stage->b[term][across + j * THREADS_ACROSS];
                float4 *block = sums + 4 * (i * COLUMN_QUADS + j);
                block[0] += left.x * right;
                block[1] += left.y * right;
                block[2] += left.z * right;
                block[3] += left.w * right;
            }
        }
    }
}

KERNEL gemm(PRODUCT_PARAMETERS) {
    local Stage stages[2];
    const Position tile = locate_tile(product);
    const Layout layout = product.layout;
    const int first_column = tile.s0 * TILE_COLUMNS;
    const int first_row = tile.s1 * TILE_ROWS;
    const int start = tile.s2 * product.slice_depth;
    const int end = min(start + product.slice_depth, product.depth);

    const uint thread = get_local_id(0);
    const int across = place_in_grid(THREADS_ACROSS).x;
    const int down = place_in_grid(THREADS_ACROSS).y;
    const int a_row = thread / (TILE_DEPTH / 4);
    const int a_term = thread % (TILE_DEPTH / 4) * 4;
    const int b_term = thread / (TILE_COLUMNS / 4);
    const int b_quad = thread % (TILE_COLUMNS / 4);
    const int b_column = first_column + 4 * b_quad;

    FIND_BESIDE_RESULT(const real, a);
    FIND_BESIDE_RESULT(float4, partials);
    SEEK_MATRIX(a, product.a, tile);
    SEEK_MATRIX(b, product.b, tile);
    prefetch_and_await(b, product, tile, EPILOGUE_ARGUMENTS);
    b += b_column * product.b.step;

    // Rows past the end repeat the last one, and are never stored.
    Row a_rows[A_FETCHES];
#pragma unroll
    for (int i = 0; i < A_FETCHES; i++)
        a_rows[i] = find_row(min(first_row + a_row + i * A_ROWS_AT_ONCE, product.rows - 1), layout);

    float4 sums[SUM_QUADS];
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) sums[i] = 0;

    for (int next = start, filling = 0; next < end + TILE_DEPTH; next += TILE_DEPTH, filling ^= 1) {
        float4 a_fetched[A_FETCHES];
        float4 b_fetched[B_FETCHES];
#pragma unroll
        for (int i = 0; i < A_FETCHES; i++)
            a_fetched[i] = fetch_terms(a, a_rows[i], next + a_term, end, layout);
#pragma unroll
        for (int i = 0; i < B_FETCHES; i++) {
            const int term = next + b_term + i * B_ROWS_AT_ONCE;
            const int count = term < end ? product.columns - b_column : 0;
            b_fetched[i] = load_spaced_quad(b + term * product.b.pitch, product.b.step, count);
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

    if (!join_slices(sums, product, tile, partials, report, (local int *)stages)) return;
#pragma unroll
    for (int block = 0; block < ROW_QUADS * COLUMN_QUADS; block++) {
        const int top = first_row + 4 * (down + block / COLUMN_QUADS * THREADS_DOWN);
        const int left = first_column + 4 * (across + block % COLUMN_QUADS * THREADS_ACROSS);
        finish_block(sums + 4 * block, 4, top, 1, left, product, tile, EPILOGUE_ARGUMENTS);
    }
}
