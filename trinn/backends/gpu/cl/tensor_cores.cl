// The instructions that reach NVIDIA's tensor cores.
//
// Data moves in chunks of 8 halves, and is multiplied in squares of 16 by 16, which a warp shares. Of the
// sums for 8 columns of a square, a thread has a float4: two neighbours in row lane / 4, from column
// 2 * (lane % 4), and then the two that lie 8 rows below.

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
#define AWAIT_COPIES(pending)                                                    \
    do {                                                                         \
        asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");      \
        if (HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); \
        barrier(CLK_LOCAL_MEM_FENCE);                                            \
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

// Adds the product of a square and 8 columns.
HELPER float4 multiply_add(const uint *left, const uint *right, float4 sums) {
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
