// What every program starts with. The structs mirror what structs.py and launches.py pack.
// PTX says that the device is a recent one of NVIDIA's, whose own instructions can be written inline, and
// HOPPER that it also has those of compute capability 9.0: see cuda/hopper.py.
//
// No kernel keeps a private array of structs across a barrier: Mesa 25.0 reads it back as zeros.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#ifndef HOPPER
#define HOPPER 0
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define HELPER static inline __attribute__((always_inline))

// A tensor arrives as a buffer and an offset in bytes, which SEEK applies. Sub-buffers would need
// the device's alignment, which is 512 bytes on some. Positions inside a tensor fit an int.
// An INPUT or an OUTPUT overlaps nothing else that the kernel writes; a TENSOR promises nothing.
#define TENSOR(type, name) global type *name, ulong name##_offset
#define INPUT(type, name) global const type *restrict name, ulong name##_offset
#define OUTPUT(type, name) global type *restrict name, ulong name##_offset
#define SEEK(name) name += name##_offset / sizeof(*name)

// The commonest kernels take all but their buffers in one struct, since each parameter slows a launch.
#define SEEK_BY(fields, name) name += fields.name##_offset / sizeof(*name)

// So does each buffer. A tensor that may share the buffer of the result `y` has a null buffer if it does.
// This must come before `y` moves.
#define FIND_BESIDE_RESULT(type, name) name = name ? name : (global type *)y

// A kernel that finds something wrong carries on, and leaves the number of its complaint and a detail.
// The first to do so wins. A complaint of 0 asks for no check, and its report may be null.
typedef struct {
    int complaint;
    long detail;
    int arrivals;  // the first of the counts of products.cl, which are here to spare a buffer
} Report;

#define CHECK global Report *report, int complaint

HELPER void complain(long detail, CHECK) {
    if (complaint && atomic_cmpxchg(&report->complaint, 0, complaint) == 0) report->detail = detail;
}

// A positive size, with what turns a division by it into a multiplication.
typedef struct {
    int value;
    uint multiplier;
    uint shift;
} Divisor;

HELPER int quotient(int number, Divisor divisor) {
    return (mul_hi((uint)number, divisor.multiplier) + number) >> divisor.shift;
}

// Removes the last digit, in base `divisor`, from `number` and returns it.
HELPER int take_digit(int *number, Divisor divisor) {
    const int rest = quotient(*number, divisor);
    const int digit = *number - rest * divisor.value;
    *number = rest;
    return digit;
}

// Shapes, positions and strides list the innermost axis first.
#define MAX_RANK 8
typedef int8 Position;

// Not an int8, whose alignment of 32 bytes drivers do not all keep inside a struct.
typedef struct {
    int s0, s1, s2, s3, s4, s5, s6, s7;
} Strides;

typedef struct {
    int count;
    int rank;
    Divisor sizes[MAX_RANK];
} Shape;

// A constant `most_axes` spares the work for the others.
HELPER Position locate_within(int index, Shape shape, int most_axes) {
    int digits[MAX_RANK];
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; axis++)
        digits[axis] = axis < most_axes && axis < shape.rank ? take_digit(&index, shape.sizes[axis]) : 0;
    return (Position)(digits[0], digits[1], digits[2], digits[3], digits[4], digits[5], digits[6], digits[7]);
}

HELPER Position locate(int index, Shape shape) {
    return locate_within(index, shape, MAX_RANK);
}

HELPER int offset_of(Position position, Strides strides) {
    const int8 terms = position * (int8)(strides.s0, strides.s1, strides.s2, strides.s3,
                                         strides.s4, strides.s5, strides.s6, strides.s7);
    const int4 sums = terms.lo + terms.hi;
    return sums.x + sums.y + sums.z + sums.w;
}

// This thread's (column, row) in a grid of the group's threads that has so many `columns`. Where it can, a
// warp takes 8 by 4, and neighbours share a column or a row in turn: NVIDIA's local memory serves a pair that
// reads the same quad at the cost of one.
HELPER int2 place_in_grid(int columns) {
    const int thread = get_local_id(0), warp = thread / 32, warps_across = (columns + 7) / 8;
    if (columns % 8 || THREADS / columns % 4) return (int2)(thread % columns, thread / columns);
    return (int2)(warp % warps_across * 8 + (thread >> 1 & 7),
                  warp / warps_across * 4 + (thread >> 3 & 2) + (thread & 1));
}

// A batch of matrices, `offset` bytes into a buffer. Rows are `pitch` apart, and columns `step`.
typedef struct {
    ulong offset;
    Strides strides;
    int pitch;
    int step;
} Matrices;

#define SEEK_MATRIX(name, matrices, position) \
    name += matrices.offset / sizeof(*name) + offset_of(position, matrices.strides)

// One spatial axis of a sliding window.
typedef struct {
    int size;
    Divisor output;
    Divisor taps;
    Divisor stride;
    int dilation;
    int before;
    int after;
} Axis;

HELPER int window_start(int output, Axis axis) {
    return output * axis.stride.value - axis.before;
}

HELPER bool is_inside(int position, Axis axis) {
    return (uint)position < (uint)axis.size;
}

#if PTX
// The value of the thread of this warp whose number differs in the bits of `flip`. All 32 must call it.
HELPER float from_neighbour(float own, int flip) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(own), "r"(flip));
    return other;
}

// It errs by two units in the last place, and gives 0 in place of a subnormal. It is volatile, or the
// compiler would branch round it wherever its result may go unused, and neighbouring calls could not overlap.
HELPER float fast_exp2(float power) {
    float result;
    asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}
#endif

// On Hopper a kernel starts before the one before it has ended. One that calls this may until then only
// prefetch, and all its threads must call it. Any other waits at its start, and lets the next one start.
// One with more than FEW_ROWS should not: the next one's groups would crowd onto the compute units that are
// free.
#define FEW_ROWS 32

HELPER void await_inputs(bool lets_next_start) {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (lets_next_start) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Has the groups fetch an equal part each of a tensor into the device's cache, if it would stay there.
HELPER void prefetch_tensor(global const void *start, ulong bytes) {
#if HOPPER
    if (get_local_id(0) != 0 || bytes > 16 << 20) return;
    const uint groups = get_num_groups(0), whole = (uint)bytes & ~15;
    const uint part = (whole / groups + 128) & ~127, first = part * (uint)get_group_id(0);
    if (first < whole) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     :: "l"(((size_t)start & ~15ul) + first), "r"(min(part, whole - first)));
    }
#endif
}

// Unlike fmax and fmin, these keep a NaN. They work on scalars and on vectors.
#define MAXIMUM(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define MINIMUM(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
