// What the kernels for attention share. Rows of q and k have `depth` numbers, and those of v and y `width`.
//
// The axes of `grid` are the block of queries, the head within its group, the group and the batch. The
// mask, which may be null, is float even beside float16 tensors, since models hide keys with numbers that
// float16 cannot hold.

typedef struct {
    Matrices q;
    Matrices k;
    Matrices v;
    Matrices y;
    Matrices mask;
    Shape grid;
    int queries;
    int keys;
    int depth;
    int width;
    float scale;
} Heads;

#define HEAD_PARAMETERS                                                                            \
    Heads heads, global const real *q, global const real *k, global const real *v, global real *y, \
    global const float *restrict mask

#define SEEK_HEAD(block)               \
    FIND_BESIDE_RESULT(const real, q); \
    FIND_BESIDE_RESULT(const real, k); \
    FIND_BESIDE_RESULT(const real, v); \
    SEEK_MATRIX(q, heads.q, block);    \
    SEEK_MATRIX(k, heads.k, block);    \
    SEEK_MATRIX(v, heads.v, block);    \
    SEEK_MATRIX(y, heads.y, block);    \
    SEEK_MATRIX(mask, heads.mask, block)

// Where the highest score starts. It is not infinite, so that a block of hidden keys gives zeros and no NaN.
#define LOWEST_PEAK (-FLT_MAX)

// What is added to a score. Queries past the end repeat the last one, and keys past the end are hidden.
HELPER float bias_of(int query, int key, Heads heads, global const float *mask, bool is_masked) {
    const int offset = min(query, heads.queries - 1) * heads.mask.pitch + key * heads.mask.step;
    return key >= heads.keys ? -INFINITY : is_masked ? mask[offset] : 0;
}
