// Attention over a paged cache, in three launches: fill the pages, attend to splits of the keys, and merge.
//
// A kv head's part of a page holds its keys as [depth][PAGE] and then its values as [PAGE][width]. So
// neighbouring threads read neighbouring numbers, first with a key each and then with a column each.

#define PAGE 16

#if HALF_CACHE
typedef ushort cached;
#define READ_CACHED(pointer) vload_half(0, (global const half *)(pointer))
#define WRITE_CACHED(value, pointer) vstore_half_rte(value, 0, (global half *)(pointer))
#else
typedef float cached;
#define READ_CACHED(pointer) (*(pointer))
#define WRITE_CACHED(value, pointer) (*(pointer) = (value))
#endif

// The pool has `pages` of `pitch` words, of which the layer takes `words`. The table has `entries`.
typedef struct {
    int tokens, kv_heads, group, depth, width, window, pairs, interleaved;
    int pages, pitch, words, entries;
    int splits;
    float scale, softcap, share;
} Layer;

#define CACHE Layer layer, TENSOR(uint, pool), INPUT(int, start), INPUT(int, places), INPUT(int, table)
#define ANGLES INPUT(float, cosines), INPUT(float, sines)
#define SEEK_CACHE() SEEK(pool), SEEK(start), SEEK(places), SEEK(table), SEEK(cosines), SEEK(sines)

// The state of a head of a token, in one split: its highest score, its weights' total, and `width` sums.
#define STATE(states, token, head, split)                                                    \
    (states + (((token) * layer.kv_heads * layer.group + (head)) * layer.splits + (split)) * \
           (layer.width + 2))
#define PEAK 0
#define TOTAL 1
#define SUMS 2

// Whether the layer exists, and the table has the entries of a place.
HELPER bool is_in_range(Layer layer, int start, int2 place) {
    const bool has_layer = layer.pages > 0 && start >= 0 && start <= layer.pitch - layer.words;
    return has_layer && place.x >= 0 && place.y >= 0 && place.y < layer.entries - place.x / PAGE;
}

// Where a kv head's part of a page starts, in `cached` numbers. The pool may be too large for an int.
HELPER long find_head(Layer layer, int start, int page, int head) {
    const long word = (long)page * layer.pitch + start;
    return word * (HALF_CACHE ? 2 : 1) + head * PAGE * (layer.depth + layer.width);
}

// One number of a head, after its turn.
HELPER float turned(Layer layer, global const real *head, int index, int token, global const float *cosines,
                    global const float *sines) {
    const float own = READ_REAL(head + index);
    if (index >= 2 * layer.pairs) return own;
    const bool is_second = layer.interleaved ? index % 2 : index >= layer.pairs;
    const int angle = token * layer.pairs + (layer.interleaved ? index / 2 : index - is_second * layer.pairs);
    const int distance = layer.interleaved ? 1 : layer.pairs;
    const float crossed = READ_REAL(head + (is_second ? index - distance : index + distance)) * sines[angle];
    return own * cosines[angle] + (is_second ? crossed : -crossed);
}
