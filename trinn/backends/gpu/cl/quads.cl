// How kernels read and write floating-point tensors.

#ifndef HALF
#define HALF 0
#endif
#ifndef WHOLE_QUADS
#define WHOLE_QUADS 0
#endif

// Arithmetic is in float, on tensors of `real`, which with HALF is float16. That needs no extension.
#if HALF
typedef ushort real;
typedef uint2 RealQuad;
#define AS_REAL_QUAD as_uint2
#define READ_REAL(pointer) vload_half(0, (global const half *)(pointer))
#define WRITE_REAL(value, pointer) vstore_half_rte(value, 0, (global half *)(pointer))

#if PTX
HELPER float2 widen_pair(uint bits) {
    float low, high;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(bits));
    return (float2)(low, high);
}

HELPER uint narrow_pair(float low, float high) {
    uint bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

HELPER float4 widen_quad(RealQuad bits) {
    return (float4)(widen_pair(bits.x), widen_pair(bits.y));
}

#define READ_QUAD(start) widen_quad(*(global const RealQuad *)(start))
#define WRITE_QUAD(quad, start) \
    (*(global RealQuad *)(start) = (uint2)(narrow_pair(quad.x, quad.y), narrow_pair(quad.z, quad.w)))
#else
HELPER float4 widen_quad(RealQuad bits) {
    return vload_half4(0, (private const half *)&bits);
}

#define READ_QUAD(start) vloada_half4(0, (global const half *)(start))
#define WRITE_QUAD(quad, start) vstorea_half4_rte(quad, 0, (global half *)(start))
#endif

#else
typedef float real;
typedef float4 RealQuad;
#define AS_REAL_QUAD as_float4
#define widen_quad(quad) (quad)
#define READ_REAL(pointer) (*(pointer))
#define WRITE_REAL(value, pointer) (*(pointer) = (value))
#define READ_QUAD(start) (*(global const float4 *)(start))
#define WRITE_QUAD(quad, start) (*(global float4 *)(start) = (quad))
#endif

// A quad is four neighbouring reals, of which only the first `count` may exist. It moves as one
// vector where it is whole and aligned, which WHOLE_QUADS promises of every quad that exists.
#if WHOLE_QUADS
#define IS_VECTOR(start, step, count) ((count) > 0)
#define HAS_PART(count) false
#else
#define IS_VECTOR(start, step, count) ((count) >= 4 && (step) == 1 && (size_t)(start) % sizeof(RealQuad) == 0)
#define HAS_PART(count) ((count) > 0)
#endif

// The count of a quad that is known to exist, as a constant if it can be.
#define WHOLE_OR(count) (WHOLE_QUADS ? 4 : (count))

// The reals are `step` apart, and those that do not exist read as 0.
HELPER float4 load_spaced_quad(global const real *start, int step, int count) {
    float4 quad = 0;
    if (IS_VECTOR(start, step, count)) {
        quad = READ_QUAD(start);
    } else if (HAS_PART(count)) {
        quad.x = READ_REAL(start);
        if (count > 1) quad.y = READ_REAL(start + step);
        if (count > 2) quad.z = READ_REAL(start + 2 * step);
        if (count > 3) quad.w = READ_REAL(start + 3 * step);
    }
    return quad;
}

HELPER float4 load_quad(global const real *start, int count) {
#if PTX && HALF && WHOLE_QUADS
    // With nothing but the load behind the condition, several loads can be on their way at once.
    return widen_quad(count > 0 ? *(global const RealQuad *)start : (RealQuad)0);
#else
    return load_spaced_quad(start, 1, count);
#endif
}

HELPER void store_quad(float4 quad, global real *start, int count) {
    if (IS_VECTOR(start, 1, count)) {
        WRITE_QUAD(quad, start);
    } else if (HAS_PART(count)) {
        WRITE_REAL(quad.x, start);
        if (count > 1) WRITE_REAL(quad.y, start + 1);
        if (count > 2) WRITE_REAL(quad.z, start + 2);
        if (count > 3) WRITE_REAL(quad.w, start + 3);
    }
}

HELPER float largest_of(float4 quad) {
    return fmax(fmax(quad.x, quad.y), fmax(quad.z, quad.w));
}

HELPER float sum_of(float4 quad) {
    return (quad.x + quad.y) + (quad.z + quad.w);
}

// The quad, with `rest` in place of all but its first `count`.
HELPER float4 first_of(float4 quad, int count, float rest) {
    return (int4)(0, 1, 2, 3) < count ? quad : rest;
}

// The least number that rounds to an infinite half.
#define BEYOND_HALF 65520.0f

// The larger magnitudes, where they are finite: an infinity times 0 is a NaN, which fmax ignores.
HELPER float4 largest_finite(float4 largest, float4 quad) {
    return fmax(largest, quad * 0 + fabs(quad));
}

// Complains if one of the first `count` of those magnitudes is too large for a `real`.
HELPER void check_range(float4 sizes, int count, CHECK) {
    const float largest = largest_of(first_of(sizes, count, 0));
    if (HALF && largest >= BEYOND_HALF) complain(convert_long_sat(largest), report, complaint);
}
