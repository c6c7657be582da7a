// Matrix products on NVIDIA's tensor cores.
//
// A work-group computes TILE_ROWS by TILE_COLUMNS results, which it shares out as warp_tiles.cl or
// warpgroup_tiles.cl says. Local memory is a ring of STAGES stages of TILE_DEPTH terms, which `cp.async`
// fills while the oldest is multiplied. `b` always has whole chunks, and WHOLE_CHUNKS promises the same of
// `a`.

#define A_CHUNKS (TILE_DEPTH / CHUNK)
#define B_CHUNKS (TILE_COLUMNS / CHUNK)
#define A_ROWS_AT_ONCE (THREADS / A_CHUNKS)
#define B_ROWS_AT_ONCE (THREADS / PANEL(B_CHUNKS))
#define A_FETCHES (TILE_ROWS / A_ROWS_AT_ONCE)

#define B_START (TILE_ROWS * A_CHUNKS)
#define STAGE_CHUNKS (B_START + TILE_DEPTH * B_CHUNKS)

// How many stages are on their way.
#define AHEAD (STAGES - 1 - LAG)

HELPER void fetch_chunk(local uint4 *target, global const real *a, Row row, int term, int end,
                        Layout layout) {
#if WHOLE_CHUNKS && WINDOWED
    const int offset = find_term(row, term, end, layout);
    start_copy(target, a + (uint)max(offset, 0), offset >= 0);
#elif WHOLE_CHUNKS
    start_copy(target, a + (uint)row + (uint)term, term < end);
#else
    uint words[4] = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const int offset = find_term(row, term + i, end, layout);
#if HALF
        words[i / 2] |= (offset < 0 ? 0u : a[offset]) << (i % 2 * 16);
#else
        words[i] = offset < 0 ? 0 : as_uint(a[offset]);
#endif
    }
    *target = (uint4)(words[0], words[1], words[2], words[3]);
#endif
}

// Starts to fill a stage with the terms from `first` on. Those from `end` on are zeros, and so are rows past
// the end: if they repeated the last one, all groups would queue for the same line of the cache.
HELPER void fill(local uint4 *stage, int first, int end, global const real *a, const Row *a_rows,
                 global const real *b, Position tile, Product product) {
    const uint thread = get_local_id(0), across = PANEL(B_CHUNKS);
    local uint4 *a_target = stage + swizzled(thread / A_CHUNKS, thread % A_CHUNKS, TILE_ROWS, A_CHUNKS);
#pragma unroll
    for (int i = 0; i < A_FETCHES; i++) {
        const bool exists =
            (int)(tile.s1 * TILE_ROWS + thread / A_CHUNKS) < product.rows - i * A_ROWS_AT_ONCE;
        fetch_chunk(a_target + i * THREADS, a, a_rows[i], first + thread % A_CHUNKS * CHUNK,
                    exists ? end : 0, product.layout);
    }

    local uint4 *b_target =
        stage + B_START + swizzled(thread / across, thread % across, TILE_DEPTH, B_CHUNKS);
    const int column = tile.s0 * TILE_COLUMNS + thread % across * CHUNK;
#pragma unroll
    for (int top = 0; top < TILE_DEPTH; top += B_ROWS_AT_ONCE) {
        if (TILE_DEPTH % B_ROWS_AT_ONCE && top + thread / across >= TILE_DEPTH) break;
        const int term = first + top + thread / across;
        global const real *row = b + (uint)(term * product.b.pitch + column);
#pragma unroll
        for (int left = 0; left < B_CHUNKS; left += across) {
            const bool exists = term < end && column + CHUNK * left < product.columns;
            start_copy(b_target + (left * TILE_DEPTH + top * across), row + CHUNK * left, exists);
        }
    }
}

KERNEL tensor_gemm(PRODUCT_PARAMETERS) {
    LOCAL_CHUNKS(ring, STAGES * STAGE_CHUNKS > FINISHING_CHUNKS ? STAGES * STAGE_CHUNKS : FINISHING_CHUNKS);
    const Position tile = locate_tile(product);
    const int first_row = tile.s1 * TILE_ROWS + get_local_id(0) / A_CHUNKS;
    const int start = tile.s2 * product.slice_depth;
    const int end = min(start + product.slice_depth, product.depth);

    FIND_BESIDE_RESULT(const real, a);
    FIND_BESIDE_RESULT(float4, partials);
    SEEK_MATRIX(a, product.a, tile);
    SEEK_MATRIX(b, product.b, tile);

    Row a_rows[A_FETCHES];
#pragma unroll
    for (int i = 0; i < A_FETCHES; i++)
        a_rows[i] = find_row(min(first_row + i * A_ROWS_AT_ONCE, product.rows - 1), product.layout);

    Sums sums[SUM_QUADS];
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) sums[i] = 0;

    prefetch_and_await(b, product, tile, EPILOGUE_ARGUMENTS);
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; stage++) {
        const int first = start + stage * TILE_DEPTH;
        if (first < end) fill(ring + stage * STAGE_CHUNKS, first, end, a, a_rows, b, tile, product);
        commit_copies();
    }
#pragma unroll 1
    for (int next = start + AHEAD * TILE_DEPTH, oldest = 0, filling = AHEAD; next < end + AHEAD * TILE_DEPTH;
         next += TILE_DEPTH) {
        local const uint4 *stage = ring + oldest * STAGE_CHUNKS;
        AWAIT_COPIES(AHEAD - 1);
        if (IS_ASYNCHRONOUS) multiply(stage, stage + B_START, sums);
        if (next < end) fill(ring + filling * STAGE_CHUNKS, next, end, a, a_rows, b, tile, product);
        commit_copies();
#if IS_ASYNCHRONOUS
        AWAIT_PRODUCTS(LAG);
#else
        multiply(stage, stage + B_START, sums);
#endif
        oldest = oldest == STAGES - 1 ? 0 : oldest + 1;
        filling = filling == STAGES - 1 ? 0 : filling + 1;
    }
#if IS_ASYNCHRONOUS
    AWAIT_PRODUCTS(0);
    hold_sums(sums, SUM_QUADS);
#endif

    float4 rounded[SUM_QUADS];
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) rounded[i] = convert_float4(sums[i]);
    if (join_slices(rounded, product, tile, partials, report, (local int *)ring))
        finish_tile(rounded, ring, product, tile, EPILOGUE_ARGUMENTS);
}
