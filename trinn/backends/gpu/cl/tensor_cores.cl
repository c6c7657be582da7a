// The instructions that reach NVIDIA's tensor cores.
//
// Data moves in chunks of 16 bytes, and is multiplied in squares of 16 rows by two chunks, which a warp
// shares. Of the sums for 8 columns of a square, a thread has four: two neighbours in row lane / 4, from
// column 2 * (lane % 4), and then the two that lie 8 rows below.
//
// Halves are summed in float. Floats are multiplied and summed as doubles. Hopper's tensor cores do that as
// fast as its other units multiply floats, and leave the threads free to fetch.
#if HALF
#define CHUNK 8
typedef float4 Sums;
#else
#define CHUNK 4
typedef double4 Sums;
#endif

#define WARPGROUPS (HOPPER && HALF)

// A matrix of `rows` by `length` chunks lies in panels of up to 8 chunks across, one after another. Within a
// row they are shuffled, so that 8 above each other are in 8 different banks. `wgmma` expects just this.
#define PANEL(length) ((length) < 8 ? (length) : 8)

HELPER uint swizzled(uint row, uint chunk, uint rows, uint length) {
    const uint panel = PANEL(length);
    return (chunk / panel * rows + row) * panel + (chunk % panel ^ row * panel / 8 % panel);
}

HELPER uint address_of(local const uint4 *chunk) {
    return (uint)(size_t)chunk;
}

// A chunk that does not exist becomes zeros, and its source is not read.
HELPER void start_copy(local uint4 *target, global const real *source, bool exists) {
#if HOPPER  // this form takes fewer instructions, and older drivers lack it
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :: "r"(address_of(target)), "l"(source), "r"((uint)exists) : "memory");
#else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address_of(target)), "l"(source), "r"(exists ? 16 : 0) : "memory");
#endif
}

HELPER void commit_copies(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until every thread's copies have arrived, but for the last `pending` batches that it committed.
// `wgmma` reads local memory by another way, which needs a fence of its own.
#define AWAIT_COPIES(pending)                                                        \
    do {                                                                             \
        asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");          \
        if (WARPGROUPS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); \
        barrier(CLK_LOCAL_MEM_FENCE);                                                \
    } while (0)

#if HOPPER
// Text that OpenCL's assembler would refuse. It is a comment until cuda/hopper.py reveals it.
#define HIDDEN(text) "/*hopper " text " hopper*/"

// Declares `count` chunks of local memory, which may be more than the 48 KB that OpenCL allows.
#define LOCAL_CHUNKS(name, count)                                                            \
    uint name##_address;                                                                     \
    asm volatile(HIDDEN("{ .shared .align 1024 .b8 " #name "[%1]; mov.u32 %0, " #name "; }") \
                 : "=r"(name##_address) : "n"(16 * (count)));                                \
    local uint4 *name = (local uint4 *)(size_t)name##_address
#else
#define LOCAL_CHUNKS(name, count) local uint4 name[count] __attribute__((aligned(128)))
#endif

// The warp reads a square, of which each thread names one chunk.
#define LOAD_SQUARE(square, form, chunk)                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(square[0]), "=r"(square[1]), "=r"(square[2]), "=r"(square[3])       \
                 : "r"(address_of(chunk)) : "memory")

#if HALF
// Adds the product of a square and 8 columns.
HELPER Sums multiply_add(const uint *left, const uint *right, Sums sums) {
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
    return (float4)(x, y, z, w);
}

// A thread has two columns of each half of a square's row. It swaps with its neighbour for a whole quad.
HELPER float4 swap_for_quad(float2 in_left, float2 in_right, bool is_odd) {
    const float2 given = is_odd ? in_left : in_right;
    const float2 taken = (float2)(from_neighbour(given.x, 1), from_neighbour(given.y, 1));
    return is_odd ? (float4)(taken, in_right) : (float4)(in_left, taken);
}

// Where that quad starts in the square's row.
HELPER int quad_column(uint lane) {
    return 8 * (lane % 2) + 4 * (lane / 2 % 2);
}
#else
// A thread has the terms lane % 4 and 4 more: on the `right` of column lane / 4, and on the left of that row
// and of the one 8 below.
HELPER Sums add_product(float4 left, float2 right, Sums sums) {
    const double4 a = convert_double4(left);
    const double2 b = convert_double2(right);
    double x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile(HIDDEN("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
                        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};")
                 : "+d"(x), "+d"(y), "+d"(z), "+d"(w)
                 : "d"(a.x), "d"(a.y), "d"(a.z), "d"(a.w), "d"(b.x), "d"(b.y));
    return (Sums)(x, y, z, w);
}

HELPER float4 floats_of(const uint *square) {
    return as_float4((uint4)(square[0], square[1], square[2], square[3]));
}

HELPER Sums multiply_add(const uint *left, const uint *right, Sums sums) {
    return add_product(floats_of(left), as_float2((uint2)(right[0], right[1])), sums);
}

// Adds the product of a square and a strip of 32 columns, of which a thread has a chunk of both its terms.
// Each of the four sums takes one column of every chunk, so the results come out in whole quads.
HELPER void add_strip(float4 left, uint4 first, uint4 second, Sums *sums) {
    sums[0] = add_product(left, as_float2((uint2)(first.x, second.x)), sums[0]);
    sums[1] = add_product(left, as_float2((uint2)(first.y, second.y)), sums[1]);
    sums[2] = add_product(left, as_float2((uint2)(first.z, second.z)), sums[2]);
    sums[3] = add_product(left, as_float2((uint2)(first.w, second.w)), sums[3]);
}

// The quad of such a strip at one place of its sums.
#define STRIP_QUAD(sums, place) (float4)((sums)[0].place, (sums)[1].place, (sums)[2].place, (sums)[3].place)
#endif
