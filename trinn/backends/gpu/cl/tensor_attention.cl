// Attention on NVIDIA's tensor cores, with scores that never leave the registers.
//
// A work-group takes QUERIES queries of one head, and KEYS keys at a time, while the next are on their way.
// Each warp has 16 of the queries. A thread has parts of two of their rows, so its peaks and totals are
// pairs.
// As in attention.cl, sums are relative to the highest score so far, and rows are padded with zeros to HEAD.

#define QUERIES (THREADS / 2)
#define CHUNKS (HEAD / CHUNK)
#define WARP_TOP ((uint)get_local_id(0) / 32 * 16)

// The values of MASK. It has MASK_STEP numbers from key to key.
enum { NO_MASK, MASK_OF_KEYS, MASK_OF_PAIRS };

// Starts to fill `count` rows, of which the first `existing` are read and have `width` numbers.
HELPER void start_rows(local uint4 *rows, int count, global const real *source, int pitch, int existing,
                       int width) {
    const int top = get_local_id(0) / CHUNKS, chunk = get_local_id(0) % CHUNKS;
    rows += swizzled(top, chunk, count, CHUNKS);
#pragma unroll
    for (int first = 0; first < count; first += THREADS / CHUNKS) {
        const bool exists = first + top < existing && CHUNK * chunk < width;
        const uint offset = (first + top) * pitch + CHUNK * chunk;
        start_copy(rows + first * PANEL(CHUNKS), source + offset, exists);
    }
}

// A stage holds the keys from `first` on, and then their values.
HELPER void start_stage(local uint4 *stage, int first, Heads heads, global const real *k,
                        global const real *v) {
    const int existing = heads.keys - first;
    start_rows(stage, KEYS, k + first * heads.k.pitch, heads.k.pitch, existing, heads.depth);
    start_rows(stage + KEYS * CHUNKS, KEYS, v + first * heads.v.pitch, heads.v.pitch, existing, heads.width);
    commit_copies();
}

// Starts to add the products of the warp's queries with every key.
HELPER void compare(local const uint4 *queries, local const uint4 *keys, uint lane, Sums *sums) {
#if WARPGROUPS
    hold_sums(sums, KEYS / 8);
    begin_products();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        const ulong left = describe(queries, WARP_TOP / 64 * 64, chunk, QUERIES, CHUNKS);
        START_PRODUCT(KEYS, sums, left, describe(keys, 0, chunk, KEYS, CHUNKS), 0);
    }
    commit_products();
#else
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        uint left[4];
        LOAD_SQUARE(left, "", queries + swizzled(WARP_TOP + lane % 16, chunk + lane / 16, QUERIES, CHUNKS));
#pragma unroll
        for (int i = 0; i < KEYS / 8; i += 2) {
            uint right[4];
            const uint key = 8 * (i + lane / 16) + lane % 8;
            LOAD_SQUARE(right, "", keys + swizzled(key, chunk + lane / 8 % 2, KEYS, CHUNKS));
            sums[i] = multiply_add(left, right, sums[i]);
            sums[i + 1] = multiply_add(left, right + 2, sums[i + 1]);
        }
    }
#endif
}

#if HALF
// Starts to add the weighted values. Two neighbouring blocks of sums lie in a warp just as a left square
// must.
HELPER void blend(const float4 *weights, local const uint4 *values, uint lane, Sums *mixture) {
    uint squares[KEYS / 16][4];
#pragma unroll
    for (int i = 0; i < KEYS / 8; i++) {
        squares[i / 2][i % 2 * 2] = narrow_pair(weights[i].x, weights[i].y);
        squares[i / 2][i % 2 * 2 + 1] = narrow_pair(weights[i].z, weights[i].w);
    }
#if WARPGROUPS
    hold_sums(mixture, CHUNKS);
    begin_products();
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++)
        START_PRODUCT_OF_SQUARE(HEAD, mixture, squares[i], describe(values, 16 * i, 0, KEYS, CHUNKS));
    commit_products();
#else
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            uint right[4];
            LOAD_SQUARE(right, ".trans",
                        values + swizzled(16 * i + lane % 16, chunk + lane / 16, KEYS, CHUNKS));
            mixture[chunk] = multiply_add(squares[i], right, mixture[chunk]);
            mixture[chunk + 1] = multiply_add(squares[i], right + 2, mixture[chunk + 1]);
        }
    }
#endif
}

// Stores the thread's parts of an upper row and of the one 8 below, of which `existing` do exist.
HELPER void store_rows(const Sums *mixture, float2 factors, global real *y, int existing, Heads heads) {
    const uint lane = get_local_id(0) % 32;
#pragma unroll
    for (int i = 0; i < HEAD / 8; i += 2) {
        const int column = 8 * i + quad_column(lane), count = heads.width - column;
        const float4 above = swap_for_quad(mixture[i].lo, mixture[i + 1].lo, lane % 2) * factors.x;
        const float4 below = swap_for_quad(mixture[i].hi, mixture[i + 1].hi, lane % 2) * factors.y;
        store_quad(above, y + column, existing > 0 ? count : 0);
        store_quad(below, y + 8 * heads.y.pitch + column, existing > 8 ? count : 0);
    }
}
#else
// A block of sums is a left square, if a thread's two keys are taken for its two terms.
HELPER void blend(const float4 *weights, local const uint4 *values, uint lane, Sums *mixture) {
#pragma unroll
    for (int i = 0; i < KEYS / 8; i++) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 8) {
            const uint key = 8 * i + lane % 4 * 2;
            add_strip(weights[i].xzyw, values[swizzled(key, chunk + lane / 4, KEYS, CHUNKS)],
                      values[swizzled(key + 1, chunk + lane / 4, KEYS, CHUNKS)], mixture + chunk / 2);
        }
    }
}

HELPER void store_rows(const Sums *mixture, float2 factors, global real *y, int existing, Heads heads) {
#pragma unroll
    for (int strip = 0; strip < HEAD / 32; strip++) {
        float4 own[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            own[i] = convert_float4(mixture[4 * strip + i] * convert_double4(factors.xxyy));
        const int column = 32 * strip + get_local_id(0) % 4 * 8, count = heads.width - column;
        global real *above = y + column, *below = above + 8 * heads.y.pitch;
        store_quad(STRIP_QUAD(own, x), above, existing > 0 ? count : 0);
        store_quad(STRIP_QUAD(own, y), above + 4, existing > 0 ? count - 4 : 0);
        store_quad(STRIP_QUAD(own, z), below, existing > 8 ? count : 0);
        store_quad(STRIP_QUAD(own, w), below + 4, existing > 8 ? count - 4 : 0);
    }
}
#endif

HELPER void await_sums(Sums *sums, int quads) {
#if WARPGROUPS
    AWAIT_PRODUCTS(0);
    hold_sums(sums, quads);
#endif
}

// What the mask adds for a key and the next. Queries past the end repeat the last one.
HELPER float2 biases_of(int query, int key, int ahead, Heads heads, global const float *mask) {
    if (MASK == MASK_OF_PAIRS) mask += min(query, heads.queries - 1) * heads.mask.pitch;
    mask += key * MASK_STEP;
    return (float2)(ahead < heads.keys - key ? mask[ahead * MASK_STEP] : 0,
                    ahead + 1 < heads.keys - key ? mask[(ahead + 1) * MASK_STEP] : 0);
}

// Scores are kept as powers of two, which spares a multiplication, unless a mask or a float could overflow.
#define IN_POWERS (HALF && MASK == NO_MASK)

HELPER float2 weights_of(float2 scores) {
    const float2 powers = IN_POWERS ? scores : scores * M_LOG2E_F;
    return (float2)(fast_exp2(powers.x), fast_exp2(powers.y));
}

HELPER float2 pair_from_neighbour(float2 own, int flip) {
    return (float2)(from_neighbour(own.x, flip), from_neighbour(own.y, flip));
}

KERNEL tensor_attention(HEAD_PARAMETERS) {
    LOCAL_CHUNKS(query_rows, (QUERIES + 4 * KEYS) * CHUNKS);
    local uint4 *stages = query_rows + QUERIES * CHUNKS;

    const Position block = locate(get_group_id(0), heads.grid);
    const uint lane = get_local_id(0) % 32;
    const int first_query = block.s0 * QUERIES;
    const int upper = first_query + WARP_TOP + lane / 4, lower = upper + 8;
    const float scale = heads.scale * (IN_POWERS ? M_LOG2E_F : 1.0f);
    SEEK_HEAD(block);
    q += first_query * heads.q.pitch;
    await_inputs(false);
    start_rows(query_rows, QUERIES, q, heads.q.pitch, heads.queries - first_query, heads.depth);
    start_stage(stages, 0, heads, k, v);

    float2 peaks = LOWEST_PEAK;
    float2 totals = 0;
    Sums mixture[HEAD / 8];
#pragma unroll
    for (int i = 0; i < HEAD / 8; i++) mixture[i] = 0;

#pragma unroll 1
    for (int first_key = 0, turn = 0; first_key < heads.keys; first_key += KEYS, turn ^= 1) {
        local const uint4 *stage = stages + turn * 2 * KEYS * CHUNKS;
        const int own_key = first_key + 2 * (lane % 4);
        Sums products[KEYS / 8];
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) products[i] = 0;
        AWAIT_COPIES(0);
        compare(query_rows, stage, lane, products);
        if (first_key + KEYS < heads.keys)
            start_stage(stages + (turn ^ 1) * 2 * KEYS * CHUNKS, first_key + KEYS, heads, k, v);
        float4 biases[KEYS / 8];
#pragma unroll
        for (int i = 0; i < KEYS / 8 * (MASK != NO_MASK); i++) {
            biases[i].lo = biases_of(upper, own_key, 8 * i, heads, mask);
            biases[i].hi = biases_of(lower, own_key, 8 * i, heads, mask);
        }
        await_sums(products, KEYS / 8);

        float4 scores[KEYS / 8];
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            scores[i] = convert_float4(products[i]);
            scores[i] = MASK == NO_MASK ? scores[i] * scale : scores[i] * scale + biases[i];
        }
        if (first_key + KEYS > heads.keys) {
#pragma unroll
            for (int i = 0; i < KEYS / 8; i++)
                scores[i] = own_key + 8 * i + (int4)(0, 1, 0, 1) < heads.keys ? scores[i] : -INFINITY;
        }
        float2 new_peaks = peaks;
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) new_peaks = fmax(new_peaks, fmax(scores[i].even, scores[i].odd));
        new_peaks = fmax(new_peaks, pair_from_neighbour(new_peaks, 1));
        new_peaks = fmax(new_peaks, pair_from_neighbour(new_peaks, 2));

        const float2 fading = weights_of(peaks - new_peaks);
        peaks = new_peaks;
        totals *= fading;
#pragma unroll
        for (int i = 0; i < HEAD / 8; i++) mixture[i] *= (Sums)(fading.x, fading.x, fading.y, fading.y);
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            scores[i] = (float4)(weights_of(scores[i].lo - peaks.x), weights_of(scores[i].hi - peaks.y));
            totals += scores[i].even + scores[i].odd;
        }
        blend(scores, stage + KEYS * CHUNKS, lane, mixture);
        await_sums(mixture, HEAD / 8);
    }

    totals += pair_from_neighbour(totals, 1);
    totals += pair_from_neighbour(totals, 2);
    store_rows(mixture, 1 / totals, y + upper * heads.y.pitch, heads.queries - upper, heads);
}
