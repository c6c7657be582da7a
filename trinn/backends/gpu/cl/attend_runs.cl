// The middle launch of paged.cl, for runs of tokens that share their keys, as those of a prompt do.

// Puts many loads of a loop on their way at once. Other compilers would take seconds over it.
#if PTX
#define STREAMING _Pragma("unroll 16")
#else
#define STREAMING
#endif

HELPER bool follows(global const int *places, int token) {
    return places[2 * token] - 1L == places[2 * token - 2] && places[2 * token + 1] == places[2 * token - 1];
}

// How many tokens a token's work-group takes: the run that it starts within its band, if it starts one.
HELPER int run_length(Layer layer, int start, global const int *places, int token, int band) {
    const int stop = min(token - token % band + band, layer.tokens);
    if (token % band && follows(places, token)) return 0;
    int end = token;
    while (end < stop && (end == token || follows(places, end)) &&
           is_in_range(layer, start, vload2(end, places)))
        end++;
    return end - token;
}

// A work-group has ROWS queries: `heads` heads that share their keys, of each token of a run. It takes a key
// for each thread at a time, and the splits take such blocks in turn. Its sums are relative to the highest
// score so far. The axes of `grid` are the split, THREADS columns, the heads, the kv head and the token.
KERNEL attend_runs(CACHE, ANGLES, INPUT(real, q), int q_pitch, OUTPUT(float, states), Shape grid, int heads,
                   CHECK) {
    local float queries[MOST_DEPTH][ROWS] __attribute__((aligned(16)));
    local float scores[THREADS][ROWS] __attribute__((aligned(16)));
    local float peaks[ROWS], fadings[ROWS];
    local long parts[THREADS / PAGE];
    SEEK_CACHE();
    SEEK(q);
    SEEK(states);
    const Position at = locate(get_group_id(0), grid);
    const int thread = get_local_id(0), split = at.s0, column = at.s1 * THREADS + thread, token = at.s4;
    const int first_head = at.s3 * layer.group + at.s2 * heads, end_head = (at.s3 + 1) * layer.group;
    const int count = run_length(layer, *start, places, token, ROWS / heads);
    const int2 place = count ? vload2(token, places) : (int2)0;
    const int low = max(place.x + 1 - layer.window, 0), end = place.x + count;
#define EXISTS(row) ((row) / heads < count && first_head + (row) % heads < end_head)

    for (int index = thread; index < (count ? ROWS * layer.depth : 0); index += THREADS) {
        const int row = index / layer.depth, term = index % layer.depth, own = token + row / heads;
        global const real *head = q + own * q_pitch + (first_head + row % heads) * layer.depth;
        queries[term][row] = EXISTS(row) ? turned(layer, head, term, own, cosines, sines) * layer.scale : 0;
    }
    if (thread < ROWS) peaks[thread] = -FLT_MAX;  // finite, so that hidden keys give zeros and no NaN
    float totals[ROWS], sums[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) totals[row] = sums[row] = 0;

    for (int block = low / PAGE * PAGE + split * THREADS; block < end; block += layer.splits * THREADS) {
        const int key = block + thread;
        int page = table[place.y + min(key, end - 1) / PAGE];
        if (!((uint)page < (uint)layer.pages)) {
            complain(token + 1, report, complaint);
            page = 0;
        }
        const long part = find_head(layer, *start, page, at.s3);
        barrier(CLK_LOCAL_MEM_FENCE);

        if (thread % PAGE == 0) parts[thread / PAGE] = part;
        float own[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) own[row] = 0;
        STREAMING
        for (int term = 0; term < layer.depth; term++) {
            const float number =
                READ_CACHED((global const cached *)pool + part + term * PAGE + thread % PAGE);
#pragma unroll
            for (int row = 0; row < ROWS; row++) own[row] += queries[term][row] * number;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const int age = place.x + row / heads - key;
            const float score = layer.softcap != 0 ? layer.softcap * tanh(own[row]) : own[row];
            scores[thread][row] = key < end && age >= 0 && age < layer.window ? score : -INFINITY;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        if (thread < ROWS) {
            float peak = peaks[thread];
            STREAMING
            for (int other = 0; other < THREADS; other++) peak = fmax(peak, scores[other][thread]);
            fadings[thread] = exp(peaks[thread] - peak);
            peaks[thread] = peak;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            scores[thread][row] = exp(scores[thread][row] - peaks[row]) * layer.share;
            totals[row] = totals[row] * fadings[row] + scores[thread][row];
            sums[row] *= fadings[row];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int first = 0; first < min(end - block, THREADS); first += PAGE) {
            global const cached *values =
                (global const cached *)pool + parts[first / PAGE] + layer.depth * PAGE;
            STREAMING
            for (int slot = 0; slot < PAGE; slot++) {
                const float value = READ_CACHED(values + slot * layer.width + min(column, layer.width - 1));
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    const float weight = scores[first + slot][row];
                    sums[row] = weight != 0 ? sums[row] + weight * value : sums[row];  // it may be garbage
                }
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        scores[thread][row] = totals[row];
        if (EXISTS(row) && column < layer.width)
            STATE(states, token + row / heads, first_head + row % heads, split)[SUMS + column] = sums[row];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (column < ROWS && EXISTS(thread)) {
        global float *state = STATE(states, token + thread / heads, first_head + thread % heads, split);
        float total = 0;
        STREAMING
        for (int other = 0; other < THREADS; other++) total += scores[other][thread];
        state[PEAK] = peaks[thread];
        state[TOTAL] = total;
    }
}
