// The primitives that OpenCL C lacks, or leaves undefined for some arguments.
//
// The generated code that follows this file defines:
//   OPERANDS(X)  X(storage type, name, widen) for each tensor that the expression reads
//   LITERALS(X)  X(type, name) for each literal; they are kernel arguments, so that they share programs
//   expression   the function of an anchor's result (0 where there is none), the operands and the literals
//   divides_by_zero  whether `expression` does, on the same arguments; it exists only where that may happen

HELPER float round_to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half *)&bits);
    return widen_half(bits);
}

HELPER float widen_bfloat(ushort bits) {
    return as_float((uint)bits << 16);
}

// Halves go to the even neighbour. A carry would turn some NaNs into numbers.
HELPER ushort bfloat_bits(float x) {
    const uint bits = as_uint(x);
    return (isnan(x) ? bits | 1 << 22 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Turns a remainder with the sign of the dividend into one with the sign of the divisor.
#define FLOORED(remainder, divisor) \
    ((remainder) != 0 && ((remainder) < 0) != ((divisor) < 0) ? (remainder) + (divisor) : (remainder))

// A function that rounds to 1 or -1 beyond one limit for floats and another for doubles. A driver may stay
// a unit in the last place short of that for ever, and `x * (1 + tanh(x))` would then grow with x.
// NVIDIA's does not.
#define SATURATED(function, x, float_limit, double_limit) \
    (!PTX && fabs(x) > (sizeof(x) == 4 ? float_limit : double_limit) ? sign(x) : function(x))

// Exact functions take longer than a float16 tensor takes to move. These err by 2e-5 of their value at
// most, and storing the result by 25 times that.
#if PTX && HALF
// The polynomial is fitted to log2(1 - erf(x)) / x up to 4. Near 0 the subtraction would cancel.
HELPER float fast_erf(float x) {
    const float size = fabs(x), within = fmin(size, 4.0f);
    const float high =
        ((1.5087376e-4f * within - 7.7643926e-4f) * within - 1.5717356e-3f) * within + 0.028661538f;
    const float slope = ((high * within - 0.14855625f) * within - 0.91841835f) * within - 1.6279078f;
    const float far = as_float(as_uint(1 - fast_exp2(within * slope)) | as_uint(x) & 1u << 31);
    return size >= 0x1p-7f ? far : x * M_2_SQRTPI_F;
}

#define ERF(x) (sizeof(x) == 4 ? fast_erf(x) : erf(x))
#define SIGMOID(x) \
    (sizeof(x) == 4 ? native_recip(1 + fast_exp2((float)(x) * -M_LOG2E_F)) : 1 / (1 + exp(-(x))))
#else
#define ERF(x) SATURATED(erf, x, 3.92f, 5.93f)
#define SIGMOID(x) (1 / (1 + exp(-(x))))
#endif

// Dividing by 0, or the lowest long by -1, traps on some processors.
HELPER long signed_div(long a, long b) {
    return b == 0 ? 0 : b == -1 ? (long)(0 - (ulong)a) : a / b;
}

HELPER long signed_rem(long a, long b) {
    return b == 0 || b == -1 ? 0 : a % b;
}

HELPER ulong unsigned_pow(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1) result *= base;
        base *= base;
    }
    return result;
}

HELPER long signed_pow(long base, long exponent) {
    return exponent < 0 && base != 1 && base != -1 ? 0 : unsigned_pow(base, exponent);
}
