// What the kernels for matrix products share. With WINDOWED they are convolutions, whose left matrix is
// read straight from the image: a row is an output pixel, and the depth runs over the window's taps and
// then the channels.

#if WINDOWED

typedef struct {
    int pitch;
    Divisor channels;
    Axis down;
    Axis across;
} Layout;

// The row's window starts at (x, y) of its image, whose first line is line z of the batch.
typedef int3 Row;

HELPER Row find_row(int row, Layout layout) {
    const int left = window_start(take_digit(&row, layout.across.output), layout.across);
    const int top = window_start(take_digit(&row, layout.down.output), layout.down);
    return (Row)(left, top, row * layout.down.size);
}

// Where a term of a row lies in the image, or -1 if it is padding or not before `end`.
HELPER int find_term(Row row, int term, int end, Layout layout) {
    const bool exists = term < end;
    const int channel = take_digit(&term, layout.channels);
    const int x = row.x + take_digit(&term, layout.across.taps) * layout.across.dilation;
    const int y = row.y + term * layout.down.dilation;
    const bool inside = exists && is_inside(y, layout.down) && is_inside(x, layout.across);
    return inside ? ((row.z + y) * layout.across.size + x) * layout.pitch + channel : -1;
}

HELPER float fetch_term(global const real *a, Row row, int term, int end, Layout layout) {
    const int offset = find_term(row, term, end, layout);
    return offset < 0 ? 0 : READ_REAL(a + offset);
}

HELPER float4 fetch_terms(global const real *a, Row row, int term, int end, Layout layout) {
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

HELPER int find_term(Row row, int term, int end, Layout layout) {
    return term < end ? row + term : -1;
}

HELPER float4 fetch_terms(global const real *a, Row row, int term, int end, Layout layout) {
    return load_quad(a + row + term, end - term);
}

#endif

// The axes of `grid` are the tile's column, its row, its slice of the depth, and then the batch. The shifts
// place each product of the batch in the result, and `tile_strides` number the tiles.
typedef struct {
    Matrices a;
    Matrices b;
    ulong partials_offset;
    Strides row_shifts;
    Strides column_shifts;
    Strides tile_strides;
    Layout layout;
    int rows;
    int columns;
    int depth;
    int slices;
    int slice_depth;
    int duty;
    Shape grid;
} Product;

#define PRODUCT_PARAMETERS                                       \
    Product product, global const real *a, global const real *b, \
    global float4 *partials, EPILOGUE_PARAMETERS

// Most products are not BATCHED, and knowing it spares a shallow tile a tenth of its instructions.
HELPER Position locate_tile(Product product) {
    return locate_within(get_group_id(0), product.grid, BATCHED ? MAX_RANK : 3);
}

// A small product fills the device by cutting its depth into slices, whose sums meet in `partials`.
// OpenCL makes a group's writes visible only to later launches, so one launch leaves the sums and a
// second collects them. PTX has a fence for the whole device, so there a tile's last group collects.
enum { WHOLE, LEAVE, COLLECT, LEAVE_OR_COLLECT };

#define SUM_QUADS (TILE_ROWS * TILE_COLUMNS / 4 / THREADS)

#if PTX
// It leaves the count at 0 for the next launch.
HELPER bool is_last_to_arrive(global int *count, int slices, local int *earlier) {
    asm volatile("membar.gl;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        *earlier = atomic_inc(count);
        if (*earlier == slices - 1) *count = 0;
        asm volatile("membar.gl;" ::: "memory");
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *earlier == slices - 1;
}
#endif

// Whether this group finishes its tile, in which case `sums` are now those of the whole depth.
// They are added in the order of the slices, so the result does not depend on which group is last.
// `spare` is local memory that is free again.
HELPER bool join_slices(float4 *sums, Product product, Position position, global float4 *partials,
                        global Report *report, local int *spare) {
    const int duty = product.duty, slices = product.slices;
    if (!SLICED || duty == WHOLE) return true;
    const int tile = offset_of(position, product.tile_strides), slice = position.s2;
    SEEK_BY(product, partials);
    partials += tile * slices * SUM_QUADS * THREADS + get_local_id(0);
    if (duty != COLLECT) {
#pragma unroll
        for (int i = 0; i < SUM_QUADS; i++) partials[(slice * SUM_QUADS + i) * THREADS] = sums[i];
    }
    if (duty == LEAVE) return false;
#if PTX
    if (duty == LEAVE_OR_COLLECT && !is_last_to_arrive(&report->arrivals + tile, slices, spare)) return false;
#endif
#pragma unroll
    for (int i = 0; i < SUM_QUADS; i++) sums[i] = 0;
#if SUM_QUADS <= 8  // or the loads would take more registers than the multiplying does
#pragma unroll 2
#else
#pragma unroll 1
#endif
    for (int other = 0; other < slices; other++) {
#pragma unroll
        for (int i = 0; i < SUM_QUADS; i++) sums[i] += partials[(other * SUM_QUADS + i) * THREADS];
    }
    return true;
}

// Ends a quad in each of `height` rows that are `spacing` apart. Rows past the end repeat the last one.
HELPER void finish_block(const float4 *sums, int height, int top, int spacing, int left, Product product,
                         Position tile, EPILOGUE_PARAMETERS) {
    int rows[MOST_ROWS];
#pragma unroll
    for (int i = 0; i < height; i++)
        rows[i] = min(top + i * spacing, product.rows - 1) + offset_of(tile, product.row_shifts);
    const int existing = (product.rows - top + spacing - 1) / spacing;
    const int column = left + offset_of(tile, product.column_shifts);
    finish_rows(sums, rows, height, existing, column, product.columns - left, EPILOGUE_ARGUMENTS);
}

// Waits for the kernel's inputs. By then `b` and the epilogue's operands are on their way into the cache.
HELPER void prefetch_and_await(global const real *b, Product product, Position tile, EPILOGUE_PARAMETERS) {
#if PTX
    if (!BATCHED && product.b.step == 1 && product.depth > 0)
        prefetch_tensor(b, ((product.depth - 1) * product.b.pitch + product.columns) * sizeof(real));
    const int lines_across = (TILE_COLUMNS * sizeof(real) + 127) / 128, rows_at_once = THREADS / lines_across;
    const int left = tile.s0 * TILE_COLUMNS + get_local_id(0) % lines_across * 128 / sizeof(real);
    const int column = min(left, product.columns - 1) + offset_of(tile, product.column_shifts);
#define PREFETCH(type, name, widen) \
    asm volatile("prefetch.global.L2 [%0];" :: "l"(name + (row * epilogue.name##_pitch + column)));
    OPERANDS(SEEK_OPERAND)
    for (int own = get_local_id(0) / lines_across; own < TILE_ROWS; own += rows_at_once) {
        const int row =
            min(tile.s1 * TILE_ROWS + own, product.rows - 1) + offset_of(tile, product.row_shifts);
        OPERANDS(PREFETCH)
    }
    await_inputs(product.rows <= FEW_ROWS);
#endif
}
