// What integer products share: how 8-bit operands are read, and what becomes of their sums.
// Sums are unsigned only so that they wrap round. A flip is 128 for int8, and puts its bytes in order.

enum { SUMS, SCALED, EVEN, ONCE, TWICE };

// The bounds apply before `zero` is added.
typedef struct {
    int kind;
    int low;
    int high;
    int zero;
} Rounding;

#define LEVELS(name) INPUT(uchar, name), INPUT(uchar, name##_zeros), int name##_flip
#define SEEK_LEVELS(name) SEEK(name), SEEK(name##_zeros)

// `scales` are the bits of floats, or fixed-point multipliers.
#define SCALING_PARAMETERS                                                                               \
    Rounding rounding, TENSOR(const int, offsets), TENSOR(const int, scales), TENSOR(const int, shifts), \
    EPILOGUE_PARAMETERS
#define SCALING_ARGUMENTS \
    rounding, offsets, offsets_offset, scales, scales_offset, shifts, shifts_offset, EPILOGUE_ARGUMENTS

HELPER int4 load_levels(global const uchar *start, int step, int count, int flip) {
    return convert_int4(FETCH(uchar, start, step, count)) ^ flip;
}

// To the nearest, with halves away from zero.
HELPER long shift_right(long x, int bits) {
    const long magnitude = (abs(x) + ((1UL << bits) >> 1)) >> bits;
    return x < 0 ? -magnitude : magnitude;
}

HELPER int requantize(int sum, int scale, int shift, Rounding rounding) {
    long rounded;
    if (rounding.kind == EVEN) {
        rounded = convert_int_sat_rte(convert_float(sum) * as_float(scale));
    } else if (rounding.kind == ONCE) {
        rounded = shift_right((long)sum * scale, 31 - shift);
    } else {
        const int raised = as_int(as_uint(sum) << max(shift, 0));
        rounded = shift_right(((long)raised * scale + (1L << 30)) >> 31, max(-shift, 0));
    }
    return clamp(rounded, (long)rounding.low, (long)rounding.high) + rounding.zero;
}

// Adds the bias, `offsets`, to the quad that starts at `row` and `column`, and stores `count` of it.
HELPER void finish_sums(uint4 totals, int row, int column, int count, SCALING_PARAMETERS) {
    SEEK(offsets);
    SEEK(scales);
    SEEK(shifts);
    const uint lanes[4] = {totals.x, totals.y, totals.z, totals.w};
    float scaled[4] = {0, 0, 0, 0};
    global uchar *bytes = (global uchar *)y + epilogue.y_offset;
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
        if (lane >= count) continue;
        const int own = column + lane;
        const int sum = as_int(lanes[lane] + as_uint(offsets[own]));
        if (rounding.kind == SUMS) {
            ((global int *)bytes)[row * epilogue.y_pitch + own] = sum;
        } else if (rounding.kind == SCALED) {
            scaled[lane] = convert_float(sum) * as_float(scales[own]);
        } else {
            const int shift = rounding.kind == EVEN ? 0 : shifts[own];
            bytes[row * epilogue.y_pitch + own] = requantize(sum, scales[own], shift, rounding);
        }
    }
    if (rounding.kind == SCALED) finish(vload4(0, scaled), row, column, count, EPILOGUE_ARGUMENTS);
}
