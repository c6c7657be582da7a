// A product with few rows, which is bound by reading its weights: those of blocks.cl or of dense.cl.
//
// A work-group streams LINE_QUADS quads of columns past ROWS rows. Its threads take the lines in turn, LINES
// at once, and then add up.

// So many neighbouring threads add up their sums among themselves.
#define TEAM (PTX && THREADS >= 32 ? 32 : LINE_QUADS)

KERNEL few_rows(WEIGHTS, TENSOR(const real, x), int x_pitch, int rows, EPILOGUE_PARAMETERS) {
    local float4 shared[ROWS][THREADS / TEAM][LINE_QUADS];
    SEEK(words);
    SEEK(x);
    const uint thread = get_local_id(0), quad = thread % LINE_QUADS;
    const uint bands = ROWS == 1 ? 1 : (rows + ROWS - 1) / ROWS;
    const int first_row = (uint)get_group_id(0) % bands * ROWS;
    const int column = (uint)get_group_id(0) / bands * 4 * LINE_QUADS + 4 * quad;
    prefetch_tensor(words, bytes_of(format));
    await_inputs(true);

    float4 sums[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) sums[row] = 0;
#pragma unroll 1
    for (int first = thread / LINE_QUADS; first * PER_WORD < format.depth;
         first += LINES * THREADS / LINE_QUADS) {
#pragma unroll
        for (int turn = 0; turn < LINES; turn++) {  // with no branch, so that their loads overlap
            const int line = first + turn * THREADS / LINE_QUADS;
            const bool exists = line * PER_WORD < format.depth;
            const Piece piece = load_piece(words, format, column, exists ? line : first);
#pragma unroll
            for (int step = 0; step < PER_WORD; step += 4) {
                const int term = line * PER_WORD + step;
                const float4 w0 = weights_at(piece, step, table), w1 = weights_at(piece, step + 1, table);
                const float4 w2 = weights_at(piece, step + 2, table), w3 = weights_at(piece, step + 3, table);
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    // Rows past the end repeat the last one, and are never stored.
                    global const real *terms = x + (min(first_row + row, rows - 1) * x_pitch + term);
                    const float4 left = load_quad(terms, format.depth - term);
                    const float4 added = (left.x * w0 + left.y * w1) + (left.z * w2 + left.w * w3);
                    sums[row] += exists ? added : 0;
                }
            }
        }
    }

#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        float4 own = sums[row];
#if PTX
#pragma unroll
        for (int flip = LINE_QUADS; flip < TEAM; flip *= 2) {
            own += (float4)(from_neighbour(own.x, flip), from_neighbour(own.y, flip),
                            from_neighbour(own.z, flip), from_neighbour(own.w, flip));
        }
#endif
        if (thread % TEAM < LINE_QUADS) shared[row][thread / TEAM][quad] = own;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int row = thread / LINE_QUADS; row < min(ROWS, rows - first_row); row += THREADS / LINE_QUADS) {
        float4 total = 0;
        for (int team = 0; team < THREADS / TEAM; team++) total += shared[row][team][quad];
        finish(total, first_row + row, column, format.columns - column, EPILOGUE_ARGUMENTS);
    }
}
