// Hopper's `wgmma`, with which the four warps of a warpgroup multiply 64 rows by up to 256 columns.
//
// It reads its matrices from local memory by itself, and runs on while the threads do other things. Each warp
// has 16 of the rows, and a thread's sums lie as in tensor_cores.cl: a float4 for every 8 columns.

// An instruction names each of a thread's sums, of which there is one for every two columns.
#define SUM_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUM_NAMES_64 SUM_NAMES_32 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUM_NAMES_128 SUM_NAMES_64                                                     \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUM_NAMES_192 SUM_NAMES_128                                                    \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUM_NAMES_256 SUM_NAMES_192                                                                \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_8(at) "+f"((at)[0]), "+f"((at)[1]), "+f"((at)[2]), "+f"((at)[3])
#define SUMS_32(at) SUMS_8(at), SUMS_8(at + 4), SUMS_8(at + 8), SUMS_8(at + 12)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 16)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 32)
#define SUMS_192(at) SUMS_128(at), SUMS_64(at + 64)
#define SUMS_256(at) SUMS_128(at), SUMS_128(at + 64)

#define WGMMA(columns, operands)                                            \
    HIDDEN("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" \
           SUM_NAMES_##columns "}, " operands ";")
#define SUMS(columns, sums) SUMS_##columns((float *)(sums))

// Starts to add the product of 16 terms to `sums`. Both matrices are described, and the rows of `right` are
// its terms if it `is_upright`, and else its columns.
#define START_PRODUCT(columns, sums, left, right, is_upright)   \
    asm volatile(WGMMA(columns, "%[a], %[b], 1, 1, 1, 0, %[t]") \
                 : SUMS(columns, sums) : [a] "l"(left), [b] "l"(right), [t] "n"(is_upright) : "memory")

// The same for an upright `right`, and a left square that each warp has in its registers.
#define START_PRODUCT_OF_SQUARE(columns, sums, left, right)                                    \
    asm volatile(WGMMA(columns, "{%[a0], %[a1], %[a2], %[a3]}, %[b], 1, 1, 1, 1")              \
                 : SUMS(columns, sums)                                                         \
                 : [a0] "r"(left[0]), [a1] "r"(left[1]), [a2] "r"(left[2]), [a3] "r"(left[3]), \
                   [b] "l"(right) : "memory")

// Describes a swizzled matrix of `rows` by `length` chunks from (row, chunk) on. `row` is a multiple of 8.
// The fields are the start, the steps from panel to panel and from 8 rows to the next 8, and the swizzle.
HELPER ulong describe(local const uint4 *matrix, uint row, uint chunk, uint rows, uint length) {
    const uint panel = PANEL(length);
    const uint start = address_of(matrix) / 16 + (chunk / panel * rows + row) * panel + chunk % panel;
    return as_ulong((uint2)(start + (rows * panel << 16), 8 * panel | (panel == 8 ? 1u : 2u) << 30));
}

// Keeps the compiler from moving a use of the sums past this point.
HELPER void hold_sums(float4 *sums, int quads) {
#pragma unroll
    for (int i = 0; i < 4 * quads; i++) asm volatile("" : "+f"(((float *)sums)[i]) :: "memory");
}

// A batch of products lies between these two.
HELPER void begin_products(void) {
    asm volatile(HIDDEN("wgmma.fence.sync.aligned;") ::: "memory");
}

HELPER void commit_products(void) {
    asm volatile(HIDDEN("wgmma.commit_group.sync.aligned;") ::: "memory");
}

// Waits for all but the last `pending` batches.
#define AWAIT_PRODUCTS(pending) \
    asm volatile(HIDDEN("wgmma.wait_group.sync.aligned %0;") :: "n"(pending) : "memory")
