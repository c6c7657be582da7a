// Products of float16 matrices on NVIDIA's tensor cores, with sums in float.
//
// A work-group computes TILE_ROWS by TILE_COLUMNS results, and each of its warps WARP_ROWS by
// WARP_COLUMNS. Local memory is a ring of STAGES stages of TILE_DEPTH terms, which `cp.async` fills while
// the oldest is multiplied. Data moves in chunks of 8 halves. `b` always has whole chunks, and
// WHOLE_CHUNKS promises the same of `a`.

#define A_CHUNKS (TILE_DEPTH / 8)
#define B_CHUNKS (TILE_COLUMNS / 8)
#define A_ROWS_AT_ONCE (THREADS / A_CHUNKS)
#define B_ROWS_AT_ONCE (THREADS / B_CHUNKS)
#define A_FETCHES (TILE_ROWS / A_ROWS_AT_ONCE)
#define B_FETCHES (TILE_DEPTH / B_ROWS_AT_ONCE)

// A warp's share, in squares of 16 by 16. A thread has two quads of each.
#define SQUARES_DOWN (WARP_ROWS / 16)
#define SQUARES_ACROSS (WARP_COLUMNS / 16)

typedef struct {
    uint4 a[TILE_ROWS * A_CHUNKS];
    uint4 b[TILE_DEPTH * B_CHUNKS];
} Stage;

// Where a chunk lies among rows of `length` chunks, so that 8 above each other are in 8 different banks.
HELPER uint swizzled(uint row, uint chunk, uint length) {
    const uint spread = length < 8 ? length : 8;
    return row * length + (chunk ^ (row * spread / 8 % spread));
}

HELPER uint address_of(local const uint4 *chunk) {
    return (uint)(size_t)chunk;
}

// An offset of -1 gives zeros.
HELPER void start_copy(local uint4 *target, global const real *source, int offset) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address_of(target)), "l"(source + max(offset, 0)), "r"(offset < 0 ? 0 : 16)
                 : "memory");
}

HELPER void fetch_chunk(local uint4 *target, global const real *a, Row row, int term, int end,
                        Layout layout) {
#if WHOLE_CHUNKS
    start_copy(target, a, find_term(row, term, end, layout));
#else
    uint pairs[4] = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int offset = find_term(row, term + i, end, layout);
        pairs[i / 2] |= (offset < 0 ? 0u : a[offset]) << (i % 2 * 16);
    }
    *target = (uint4)(pairs[0], pairs[1], pairs[2], pairs[3]);
#endif
}

// The warp reads a square, of which each thread names one chunk.
#define LOAD_SQUARE(square, form, chunk)                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(square[0]), "=r"(square[1]), "=r"(square[2]), "=r"(square[3])     \
                 : "r"(address_of(chunk)) : "memory")

// Adds the product of a square and 8 columns.
HELPER float4 multiply_add(const uint *left, const uint *right, float4 sums) {
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
    return (float4)(x, y, z, w);
}

HELPER void multiply(local const Stage *stage, uint top, uint left, uint lane, float4 *sums) {
#pragma unroll
    for (int term = 0; term < TILE_DEPTH; term += 16) {
        uint a_squares[SQUARES_DOWN][4];
#pragma unroll
        for (int i = 0; i < SQUARES_DOWN; i++) {
            const uint place = swizzled(top + 16 * i + lane % 16, term / 8 + lane / 16, A_CHUNKS);
            LOAD_SQUARE(a_squares[i], "", stage->a + place);
        }
#pragma unroll
        for (int j = 0; j < SQUARES_ACROSS; j++) {
            uint b_square[4];
            const uint place = swizzled(term + lane % 16, left / 8 + 2 * j + lane / 16, B_CHUNKS);
            LOAD_SQUARE(b_square, ".trans", stage->b + place);
#pragma unroll
            for (int i = 0; i < SQUARES_DOWN; i++) {
                float4 *square = sums + 2 * (j * SQUARES_DOWN + i);
                square[0] = multiply_add(a_squares[i], b_square, square[0]);
                square[1] = multiply_add(a_squares[i], b_square + 2, square[1]);
            }
        }
    }
}

// A thread has two columns of each half of a square's row. It swaps with its neighbour for a whole quad.
HELPER float4 swap_for_quad(float2 in_left, float2 in_right, bool is_odd) {
    const float2 given = is_odd ? in_left : in_right;
    const float2 taken = (float2)(from_neighbour(given.x, 1), from_neighbour(given.y, 1));
    return is_odd ? (float4)(taken, in_right) : (float4)(in_left, taken);
}

KERNEL tensor_gemm(PRODUCT_PARAMETERS) {
    local Stage stages[STAGES] __attribute__((aligned(128)));
    const Position tile = locate(get_group_id(0), grid);
    const int first_column = tile.s0 * TILE_COLUMNS;
    const int first_row = tile.s1 * TILE_ROWS;
    const int start = tile.s2 * slice_depth;
    const int end = min(start + slice_depth, depth);

    const uint thread = get_local_id(0);
    const uint lane = thread % 32;
    const uint warp_top = thread / 32 / (TILE_COLUMNS / WARP_COLUMNS) * WARP_ROWS;
    const uint warp_left = thread / 32 % (TILE_COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
    const int a_row = thread / A_CHUNKS;
    const int a_chunk = thread % A_CHUNKS;
    const int b_term = thread / B_CHUNKS;
    const int b_chunk = thread % B_CHUNKS;
    const int b_column = first_column + 8 * b_chunk;

    SEEK(a);
    SEEK(b);
    a += offset_of(tile, a_strides);
    b += offset_of(tile, b_strides);

    // Rows past the end repeat the last one, and are never stored.
    Row a_rows[A_FETCHES];
#pragma unroll
    for (int i = 0; i < A_FETCHES; i++)
        a_rows[i] = find_row(min(first_row + a_row + i * A_ROWS_AT_ONCE, rows - 1), layout);

    float4 sums[SUM_QUADS];
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) sums[i] = 0;

    const int lead = (STAGES - 1) * TILE_DEPTH;
    for (int next = start, filling = 0; next < end + lead; next += TILE_DEPTH) {
        const bool is_primed = next >= start + lead;
        if (is_primed) {
            asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (next < end) {
#pragma unroll
            for (int i = 0; i < A_FETCHES; i++) {
                const uint place = swizzled(a_row + i * A_ROWS_AT_ONCE, a_chunk, A_CHUNKS);
                fetch_chunk(stages[filling].a + place, a, a_rows[i], next + 8 * a_chunk, end, layout);
            }
#pragma unroll
            for (int i = 0; i < B_FETCHES; i++) {
                const int term = b_term + i * B_ROWS_AT_ONCE;
                const bool exists = next + term < end && b_column < columns;
                start_copy(stages[filling].b + swizzled(term, b_chunk, B_CHUNKS), b,
                           exists ? (next + term) * b_pitch + b_column : -1);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        filling = filling == STAGES - 1 ? 0 : filling + 1;
        if (is_primed) multiply(stages + filling, warp_top, warp_left, lane, sums);
    }

    if (!JOIN_SLICES(sums, tile, stages)) return;
    const bool is_odd = lane % 2;
    const int own_column = 8 * is_odd + 4 * (lane / 2 % 2);
#pragma unroll
    for (int block = 0; block < SUM_QUADS / 4; block++) {  // two squares, one above the other
        const float4 *own = sums + 4 * block;
        const float4 quads[4] = {
            swap_for_quad(own[0].lo, own[1].lo, is_odd), swap_for_quad(own[0].hi, own[1].hi, is_odd),
            swap_for_quad(own[2].lo, own[3].lo, is_odd), swap_for_quad(own[2].hi, own[3].hi, is_odd)};
        const int top = first_row + warp_top + 2 * block % SQUARES_DOWN * 16 + lane / 4;
        const int left = first_column + warp_left + 2 * block / SQUARES_DOWN * 16 + own_column;
        const int4 lines = top + (int4)(0, 8, 16, 24);
        finish_block(quads, lines + offset_of(tile, row_shifts), left + offset_of(tile, column_shifts),
                     (lines < rows) & (columns - left), EPILOGUE_ARGUMENTS);
    }
}
