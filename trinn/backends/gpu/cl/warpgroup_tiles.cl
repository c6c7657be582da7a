// The tile of tensor_gemm.cl for `wgmma`: each warpgroup has 64 whole rows of the results.

// LAG stages are still being multiplied when the next is started. Without one the tensor cores pause at each
// barrier, unless another work-group keeps them busy.
#define IS_ASYNCHRONOUS 1
#define LAG (STAGES > 3)

// The sums pass through local memory on their way out. Two spare quads spread its rows over the banks.
#define FINISHING_PITCH (TILE_COLUMNS / 4 + 2)
#define FINISHING_CHUNKS (TILE_ROWS * FINISHING_PITCH)

HELPER void multiply(local const uint4 *a, local const uint4 *b, float4 *sums) {
    const uint top = (uint)get_local_id(0) / 128 * 64;
    begin_products();
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term += 16) {
        const ulong left = describe(a, top, term / 8, TILE_ROWS, TILE_DEPTH / 8);
        const ulong right = describe(b, term, 0, TILE_DEPTH, TILE_COLUMNS / 8);
        START_PRODUCT(TILE_COLUMNS, sums, left, right, 1);
    }
    commit_products();
}

// Neighbouring threads then have neighbouring quads of a row, and each has several rows in flight.
HELPER void finish_tile(const float4 *sums, local uint4 *spare, Product product, Position tile,
                        EPILOGUE_PARAMETERS) {
    const uint thread = get_local_id(0);
    local float2 *pairs = (local float2 *)(spare + (thread / 32 * 16 + thread % 32 / 4) * FINISHING_PITCH);
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) {
        pairs[4 * i + thread % 4] = sums[i].lo;
        pairs[4 * i + thread % 4 + 16 * FINISHING_PITCH] = sums[i].hi;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint across = 2 * PANEL(TILE_COLUMNS / 8), spacing = THREADS / across, height = TILE_ROWS / spacing;
    const uint row = thread / across;
#pragma unroll 1
    for (uint quad = thread % across; quad < TILE_COLUMNS / 4; quad += across) {
        float4 quads[MOST_ROWS];
#pragma unroll
        for (int i = 0; i < height; i++)
            quads[i] = as_float4(spare[(row + i * spacing) * FINISHING_PITCH + quad]);
        finish_block(quads, height, tile.s1 * TILE_ROWS + row, spacing, tile.s0 * TILE_COLUMNS + 4 * quad,
                     product, tile, EPILOGUE_ARGUMENTS);
    }
}
