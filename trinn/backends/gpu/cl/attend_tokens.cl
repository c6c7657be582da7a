// The middle launch of paged.cl for a step that decodes. That is bound by the time that a load takes, so each
// thread starts all its loads for a page at once.
//
// A work-group has one token, and four heads that share their keys: the parts of a float4. Each team of 32
// threads takes a page at a time. A thread has four of its keys, and every eighth of their terms and of their
// values' quads. Its sums are relative to the highest score that it has seen. The cache is of `real`.

#define TEAMS (THREADS / 32)
#define TERMS (MOST_DEPTH / 8)
#define QUADS (MOST_WIDTH / 32)

HELPER RealQuad fetch_quad(global const real *start, bool exists, bool is_aligned) {
    if (!exists) return 0;
    return is_aligned ? *(global const RealQuad *)start : AS_REAL_QUAD(vload4(0, start));
}

// Keys and values that the token does not see may be garbage.
HELPER void fetch_page(RealQuad *keys, RealQuad values[][QUADS], global const real *part, const bool *is_seen,
                       Layer layer, bool is_aligned) {
    const int slot = get_local_id(0) % 4 * 4, share = get_local_id(0) % 32 / 4;
#pragma unroll
    for (int i = 0, term = share; i < TERMS; i++, term += 8)
        keys[i] = fetch_quad(part + (term * PAGE + slot), term < layer.depth, is_aligned);
#pragma unroll
    for (int key = 0; key < 4; key++) {
        global const real *row = part + (layer.depth * PAGE + (slot + key) * layer.width);
#pragma unroll
        for (int i = 0, column = 4 * share; i < QUADS; i++, column += 32)
            values[key][i] = fetch_quad(row + column, is_seen[key] && column < layer.width, is_aligned);
    }
}

// The axes of `grid` are the split, one that is not used, the heads, the kv head and the token.
KERNEL attend_tokens(CACHE, ANGLES, INPUT(real, q), int q_pitch, OUTPUT(float, states), Shape grid, int heads,
                     CHECK) {
    local float4 queries[MOST_DEPTH], shared[4][THREADS], peaks[4 * TEAMS], totals[4 * TEAMS];
    SEEK_CACHE();
    SEEK(q);
    SEEK(states);
    const Position at = locate(get_group_id(0), grid);
    const int thread = get_local_id(0), split = at.s0, token = at.s4;
    const int first_head = at.s3 * layer.group + at.s2 * 4, count = min(layer.group - at.s2 * 4, 4);
    const int team = thread / 32, share = thread % 32 / 4;
    const int2 place = vload2(token, places);
    const int end = is_in_range(layer, *start, place) ? place.x + 1 : 0, low = max(end - layer.window, 0);

    for (int index = thread; index < 4 * MOST_DEPTH; index += THREADS) {
        global const real *head =
            q + token * q_pitch + (first_head + min(index % 4, count - 1)) * layer.depth;
        const float query = turned(layer, head, min(index / 4, layer.depth - 1), token, cosines, sines);
        ((local float *)queries)[index] = index / 4 < layer.depth ? query * layer.scale : 0;
    }

    float4 peak = -FLT_MAX, total = 0, sums[4][QUADS];  // the sums are by head, and their parts are columns
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) sums[i / QUADS][i % QUADS] = 0;
    for (int block = low / PAGE + split * TEAMS; block * PAGE < end; block += layer.splits * TEAMS) {
        int page = table[place.y + min(block + team, (end - 1) / PAGE)];
        if (!((uint)page < (uint)layer.pages)) {
            complain(token + 1, report, complaint);
            page = 0;
        }
        bool is_seen[4];
#pragma unroll
        for (int i = 0, key = (block + team) * PAGE + thread % 4 * 4; i < 4; i++, key++)
            is_seen[i] = low <= key && key < end;
        global const real *part = (global const real *)pool + find_head(layer, *start, page, at.s3);
        RealQuad keys[TERMS], values[4][QUADS];
        if ((size_t)part % sizeof(RealQuad) == 0) fetch_page(keys, values, part, is_seen, layer, true);
        else fetch_page(keys, values, part, is_seen, layer, false);
        barrier(CLK_LOCAL_MEM_FENCE);

        float4 scores[4] = {0, 0, 0, 0};
#pragma unroll
        for (int i = 0; i < TERMS; i++) {
            const float4 query = queries[share + 8 * i], terms = widen_quad(keys[i]);
            scores[0] += query * terms.x;
            scores[1] += query * terms.y;
            scores[2] += query * terms.z;
            scores[3] += query * terms.w;
        }
#pragma unroll
        for (int key = 0; key < 4; key++) shared[key][thread] = scores[key];
        barrier(CLK_LOCAL_MEM_FENCE);

        float4 highest = peak;
#pragma unroll
        for (int key = 0; key < 4; key++) {
            float4 score = 0;
#pragma unroll
            for (int other = 0; other < 8; other++) score += shared[key][32 * team + 4 * other + thread % 4];
            if (SOFTCAP) score = layer.softcap * tanh(score);
            scores[key] = is_seen[key] ? score : -INFINITY;
            highest = fmax(highest, scores[key]);
        }
        const float4 fading = exp(peak - highest);
        peak = highest;
        total *= fading;
#define BY_HEAD(operator, factors, others)              \
    _Pragma("unroll") for (int i = 0; i < QUADS; i++) { \
        sums[0][i] operator factors.x * (others);       \
        sums[1][i] operator factors.y * (others);       \
        sums[2][i] operator factors.z * (others);       \
        sums[3][i] operator factors.w * (others);       \
    }
        BY_HEAD(*=, fading, 1)
#pragma unroll
        for (int key = 0; key < 4; key++) {
            const float4 weights = exp(scores[key] - peak) * layer.share;
            total += weights;
            BY_HEAD(+=, weights, widen_quad(values[key][i]))
        }
    }

    // The threads that have the same columns add up their sums, relative to the group's highest score.
    if (share == 0) peaks[4 * team + thread % 4] = peak;
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 highest = peak;
    for (int other = 0; other < 4 * TEAMS; other++) highest = fmax(highest, peaks[other]);
    const float4 fading = exp(peak - highest);
    if (share == 0) totals[4 * team + thread % 4] = total * fading;
    BY_HEAD(*=, fading, 1)
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
#pragma unroll
        for (int head = 0; head < 4; head++) shared[head][thread] = sums[head][i];
        barrier(CLK_LOCAL_MEM_FENCE);
        const int column = 32 * i + thread % 32;
        for (int head = team; head < count && column < layer.width; head += TEAMS) {
            local const float *own = (local const float *)(shared[head] + thread % 32 / 4 * 4) + thread % 4;
            float sum = 0;
            for (int other = 0; other < 4 * TEAMS; other++) sum += own[other / 4 * 128 + other % 4 * 4];
            STATE(states, token, first_head + head, split)[SUMS + column] = sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (thread < count) {
        global float *state = STATE(states, token, first_head + thread, split);
        float sum = 0;
        for (int other = 0; other < 4 * TEAMS; other++)
            sum += ((local const float *)totals)[4 * other + thread];
        state[PEAK] = thread == 0 ? highest.x : thread == 1 ? highest.y : thread == 2 ? highest.z : highest.w;
        state[TOTAL] = sum;
    }
}
