// Attention in one pass, with scores that never leave local memory.
//
// A work-group takes QUERIES queries of one head, and KEYS keys at a time. For the scores, a thread has
// 4 queries by KEYS_EACH keys, and for the mixture a quad of each of MIXED queries. For the softmax, a team
// of LANES threads has one query. Sums are relative to the highest score so far, and are scaled down when
// that rises. Rows of q, k and v are padded with zeros to HEAD numbers.

#define QUERIES (THREADS / LANES)
#define LANES 4
#define THREADS_DOWN (QUERIES / 4)
#define THREADS_ACROSS (THREADS / THREADS_DOWN)
#define KEYS_EACH (KEYS / THREADS_ACROSS)
#define HEAD_QUADS (HEAD / 4)
#define KEY_QUADS (KEYS / 4)
#define MIXED (HEAD_QUADS / LANES)
#define MIXED_APART (QUERIES / MIXED)

// The spare quad spreads rows over the memory banks.
typedef float4 HeadRow[HEAD_QUADS + 1];
typedef float4 ScoreRow[KEY_QUADS + 1];

// Fills `count` rows, of which the first `existing` are read and have `width` numbers.
HELPER void fetch_rows(local HeadRow *rows, int count, global const real *source, int pitch, int existing,
                       int width) {
    const int quad = get_local_id(0) % HEAD_QUADS;
#pragma unroll
    for (int first = 0; first < count; first += THREADS / HEAD_QUADS) {
        const int row = first + get_local_id(0) / HEAD_QUADS;
        rows[row][quad] = load_quad(source + row * pitch + 4 * quad, row < existing ? width - 4 * quad : 0);
    }
}

HELPER void compare(local const HeadRow *queries, local const HeadRow *keys, float sums[][KEYS_EACH]) {
#pragma unroll 4
    for (int quad = 0; quad < HEAD_QUADS; quad++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float4 query = queries[i * THREADS_DOWN][quad];
#pragma unroll
            for (int j = 0; j < KEYS_EACH; j++) {
                const float4 key = keys[j * THREADS_ACROSS][quad];
                sums[i][j] = sums[i][j] + query.x * key.x + query.y * key.y;
                sums[i][j] = sums[i][j] + query.z * key.z + query.w * key.w;
            }
        }
    }
}

KERNEL attention(HEAD_PARAMETERS) {
    local HeadRow query_rows[QUERIES];
    local HeadRow key_rows[KEYS];  // the keys, and then their values
    local ScoreRow scores[QUERIES];
    local float4 shares[QUERIES];  // a number from each lane of a team
    local float fadings[QUERIES];

    const Position block = locate(get_group_id(0), heads.grid);
    const int first_query = block.s0 * QUERIES;
    const int across = place_in_grid(THREADS_ACROSS).x;
    const int down = place_in_grid(THREADS_ACROSS).y;
    const int team = get_local_id(0) / LANES;
    const int lane = get_local_id(0) % LANES;
    const int mixed_quad = place_in_grid(HEAD_QUADS).x;
    const int mixed_row = place_in_grid(HEAD_QUADS).y;
    const bool is_masked = mask;
    const int queries = heads.queries, keys = heads.keys;
    SEEK_HEAD(block);
    q += first_query * heads.q.pitch;
    y += first_query * heads.y.pitch + 4 * mixed_quad;
    await_inputs(false);
    fetch_rows(query_rows, QUERIES, q, heads.q.pitch, queries - first_query, heads.depth);

    float peak = LOWEST_PEAK;
    float total = 0;
    const float share = ldexp(1.0f, clz(keys) - 32);  // under 1 / keys, so that the mixture cannot overflow
    float4 mixture[MIXED];
#pragma unroll
    for (int i = 0; i < MIXED; i++) mixture[i] = 0;

    for (int first_key = 0; first_key < keys; first_key += KEYS) {
        const int existing = keys - first_key;
        fetch_rows(key_rows, KEYS, k + first_key * heads.k.pitch, heads.k.pitch, existing, heads.depth);
        barrier(CLK_LOCAL_MEM_FENCE);

        float sums[4][KEYS_EACH] = {{0}};
        compare(query_rows + down, key_rows + across, sums);
#pragma unroll
        for (int i = 0; i < 4 * KEYS_EACH; i++) {
            const int row = down + i / KEYS_EACH * THREADS_DOWN;
            const int column = across + i % KEYS_EACH * THREADS_ACROSS;
            const float bias = bias_of(first_query + row, first_key + column, heads, mask, is_masked);
            const float sum = sums[i / KEYS_EACH][i % KEYS_EACH];
            ((local float *)scores[row])[column] = sum * heads.scale + bias;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        fetch_rows(key_rows, KEYS, v + first_key * heads.v.pitch, heads.v.pitch, existing, heads.width);
        float4 largest = peak;
#pragma unroll
        for (int i = 0; i < KEY_QUADS; i += LANES) largest = fmax(largest, scores[team][i + lane]);
        ((local float *)shares)[get_local_id(0)] = largest_of(largest);
        barrier(CLK_LOCAL_MEM_FENCE);

        const float new_peak = largest_of(shares[team]);
        const float fading = exp(peak - new_peak);
        peak = new_peak;
        total *= fading;
        if (lane == 0) fadings[team] = fading;
#pragma unroll
        for (int i = 0; i < KEY_QUADS; i += LANES) {
            const float4 weights = exp(scores[team][i + lane] - peak) * share;
            scores[team][i + lane] = weights;
            total += sum_of(weights);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
        for (int i = 0; i < MIXED; i++) mixture[i] *= fadings[mixed_row + i * MIXED_APART];
#pragma unroll 4
        for (int quad = 0; quad < KEY_QUADS; quad++) {
            local const HeadRow *values = key_rows + 4 * quad;
#pragma unroll
            for (int i = 0; i < MIXED; i++) {
                const float4 weights = scores[mixed_row + i * MIXED_APART][quad];
                mixture[i] = mixture[i] + weights.x * values[0][mixed_quad] +
                             weights.y * values[1][mixed_quad] + weights.z * values[2][mixed_quad] +
                             weights.w * values[3][mixed_quad];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    ((local float *)shares)[get_local_id(0)] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int i = 0; i < MIXED; i++) {
        const int row = mixed_row + i * MIXED_APART;
        const float factor = keys ? 1 / sum_of(shares[row]) : 0;
        const int count = first_query + row < queries ? heads.width - 4 * mixed_quad : 0;
        store_quad(mixture[i] * factor, y + row * heads.y.pitch, count);
    }
}
