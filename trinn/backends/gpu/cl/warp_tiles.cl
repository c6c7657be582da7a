// The tile of tensor_gemm.cl for `mma.sync`: each warp has WARP_ROWS by WARP_COLUMNS of the results.

#define SQUARES_DOWN (WARP_ROWS / 16)
#define WARP_TOP ((uint)get_local_id(0) / 32 / (TILE_COLUMNS / WARP_COLUMNS) * WARP_ROWS)
#define WARP_LEFT ((uint)get_local_id(0) / 32 % (TILE_COLUMNS / WARP_COLUMNS) * WARP_COLUMNS)

#define IS_ASYNCHRONOUS 0
#define LAG 0
#define FINISHING_CHUNKS 0

// Reads the warp's squares of `a` that start at a term.
HELPER void load_squares(uint squares[SQUARES_DOWN][4], local const uint4 *a, int term) {
    const uint lane = get_local_id(0) % 32;
#pragma unroll
    for (int i = 0; i < SQUARES_DOWN; i++) {
        const uint row = WARP_TOP + 16 * i + lane % 16, chunk = term / CHUNK + lane / 16;
        LOAD_SQUARE(squares[i], "", a + swizzled(row, chunk, TILE_ROWS, TILE_DEPTH / CHUNK));
    }
}

#if HALF
#define SQUARES_ACROSS (WARP_COLUMNS / 16)

HELPER void multiply(local const uint4 *a, local const uint4 *b, float4 *sums) {
    const uint lane = get_local_id(0) % 32;
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term += 16) {
        uint a_squares[SQUARES_DOWN][4];
        load_squares(a_squares, a, term);
#pragma unroll
        for (int j = 0; j < SQUARES_ACROSS; j++) {
            uint b_square[4];
            const uint chunk = WARP_LEFT / 8 + 2 * j + lane / 16;
            LOAD_SQUARE(b_square, ".trans",
                        b + swizzled(term + lane % 16, chunk, TILE_DEPTH, TILE_COLUMNS / 8));
#pragma unroll
            for (int i = 0; i < SQUARES_DOWN; i++) {
                float4 *square = sums + 2 * (j * SQUARES_DOWN + i);
                square[0] = multiply_add(a_squares[i], b_square, square[0]);
                square[1] = multiply_add(a_squares[i], b_square + 2, square[1]);
            }
        }
    }
}

HELPER void finish_tile(const float4 *sums, local uint4 *spare, Product product, Position tile,
                        EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32;
    const bool is_odd = lane % 2;
#pragma unroll
    for (int block = 0; block < SUM_QUADS / 4; block++) {  // two squares, one above the other
        const float4 *own = sums + 4 * block;
        const float4 quads[4] = {
            swap_for_quad(own[0].lo, own[1].lo, is_odd), swap_for_quad(own[0].hi, own[1].hi, is_odd),
            swap_for_quad(own[2].lo, own[3].lo, is_odd), swap_for_quad(own[2].hi, own[3].hi, is_odd)};
        const int top = tile.s1 * TILE_ROWS + WARP_TOP + 2 * block % SQUARES_DOWN * 16 + lane / 4;
        const int left =
            tile.s0 * TILE_COLUMNS + WARP_LEFT + 2 * block / SQUARES_DOWN * 16 + quad_column(lane);
        finish_block(quads, 4, top, 8, left, product, tile, EPILOGUE_ARGUMENTS);
    }
}
#else
#define STRIPS (WARP_COLUMNS / 32)

// A thread reads the chunk of a strip that gives it the quads lane % 4 and 4 more, so stores coalesce.
HELPER void multiply(local const uint4 *a, local const uint4 *b, Sums *sums) {
    const uint lane = get_local_id(0) % 32, own_chunk = WARP_LEFT / 4 + lane / 8 + (lane & 4);
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term += 8) {
        uint a_squares[SQUARES_DOWN][4];
        load_squares(a_squares, a, term);
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            const uint row = term + lane % 4, chunk = own_chunk + 8 * j;
            const uint4 first = b[swizzled(row, chunk, TILE_DEPTH, TILE_COLUMNS / 4)];
            const uint4 second = b[swizzled(row + 4, chunk, TILE_DEPTH, TILE_COLUMNS / 4)];
#pragma unroll
            for (int i = 0; i < SQUARES_DOWN; i++)
                add_strip(floats_of(a_squares[i]), first, second, sums + 4 * (j * SQUARES_DOWN + i));
        }
    }
}

HELPER void finish_tile(const float4 *sums, local uint4 *spare, Product product, Position tile,
                        EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32;
#pragma unroll
    for (int block = 0; block < 2 * STRIPS; block++) {  // half a strip, in all the warp's rows
        float4 quads[2 * SQUARES_DOWN];
#pragma unroll
        for (int i = 0; i < SQUARES_DOWN; i++) {
            const float4 *own = sums + 4 * (block / 2 * SQUARES_DOWN + i);
            quads[2 * i] = block % 2 ? STRIP_QUAD(own, y) : STRIP_QUAD(own, x);
            quads[2 * i + 1] = block % 2 ? STRIP_QUAD(own, w) : STRIP_QUAD(own, z);
        }
        const int top = tile.s1 * TILE_ROWS + WARP_TOP + lane / 4;
        const int left = tile.s0 * TILE_COLUMNS + WARP_LEFT + 16 * block + lane % 4 * 4;
        finish_block(quads, 2 * SQUARES_DOWN, top, 8, left, product, tile, EPILOGUE_ARGUMENTS);
    }
}
#endif
