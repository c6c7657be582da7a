// The first and the last launch of paged.cl.

#define SPLITS_AT_ONCE 8

// A thread writes one number of a key or of a value.
KERNEL fill_pages(CACHE, ANGLES, INPUT(real, k), int k_pitch, INPUT(real, v), int v_pitch, CHECK) {
    const int index = get_global_id(0) % (layer.depth + layer.width);
    const int head = get_global_id(0) / (layer.depth + layer.width) % layer.kv_heads;
    const int token = get_global_id(0) / (layer.depth + layer.width) / layer.kv_heads;
    if (token >= layer.tokens) return;
    SEEK_CACHE();
    SEEK(k);
    SEEK(v);
    const int2 place = vload2(token, places);
    const int page = is_in_range(layer, *start, place) ? table[place.y + place.x / PAGE] : -1;
    if (!((uint)page < (uint)layer.pages)) {
        complain(token + 1, report, complaint);
        return;
    }
    global cached *part = (global cached *)pool + find_head(layer, *start, page, head);
    const int slot = place.x % PAGE, column = index - layer.depth;
    if (column < 0) {
        const float key =
            turned(layer, k + token * k_pitch + head * layer.depth, index, token, cosines, sines);
        WRITE_CACHED(key, part + index * PAGE + slot);
    } else {
        const float value = READ_REAL(v + token * v_pitch + head * layer.width + column);
        WRITE_CACHED(value, part + layer.depth * PAGE + slot * layer.width + column);
    }
}

// A thread gives one number of the result.
KERNEL merge_splits(Layer layer, INPUT(float, states), INPUT(float, sinks), OUTPUT(real, y), int y_pitch) {
    const int columns = layer.kv_heads * layer.group * layer.width;
    const int token = get_global_id(0) / columns, column = get_global_id(0) % columns;
    if (token >= layer.tokens) return;
    SEEK(states);
    SEEK(sinks);
    SEEK(y);
    const int head = column / layer.width;
    float peak = fmax(sinks[head], -FLT_MAX), total = exp(sinks[head] - peak) * layer.share, sum = 0;
    for (int first = 0; first < layer.splits; first += SPLITS_AT_ONCE) {
        float peaks[SPLITS_AT_ONCE], totals[SPLITS_AT_ONCE], sums[SPLITS_AT_ONCE], highest = peak;
#pragma unroll
        for (int i = 0; i < SPLITS_AT_ONCE; i++) {
            global const float *state = STATE(states, token, head, min(first + i, layer.splits - 1));
            peaks[i] = state[PEAK], totals[i] = state[TOTAL], sums[i] = state[SUMS + column % layer.width];
        }
#pragma unroll
        for (int i = 0; i < SPLITS_AT_ONCE; i++) highest = fmax(highest, peaks[i]);
        total *= exp(peak - highest);
        sum *= exp(peak - highest);
        peak = highest;
#pragma unroll
        for (int i = 0; i < SPLITS_AT_ONCE; i++) {
            const float fading = exp(peaks[i] - peak);
            if (first + i < layer.splits) total += totals[i] * fading, sum += sums[i] * fading;
        }
    }
    WRITE_REAL(sum / total, y + token * y_pitch + column);
}
