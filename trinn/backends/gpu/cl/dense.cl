// Weights that are a plain matrix, in the terms of blocks.cl, so that few_rows.cl can stream either.

#define PER_WORD 4

typedef struct {
    int depth;
    int columns;
    int pitch;
} Format;

#define WEIGHTS Format format, TENSOR(const real, words), INPUT(float, table)

typedef struct {
    float4 rows[PER_WORD];
} Piece;

HELPER Piece load_piece(global const real *words, Format format, int column, int line) {
    Piece piece;
#pragma unroll
    for (int step = 0, term = line * PER_WORD; step < PER_WORD; step++, term++) {
        const int count = term < format.depth ? format.columns - column : 0;
        piece.rows[step] = load_quad(words + (term * format.pitch + column), count);
    }
    return piece;
}

HELPER float4 weights_at(Piece piece, int step, global const float *table) {
    return piece.rows[step];
}

HELPER ulong bytes_of(Format format) {
    return ((format.depth - 1) * format.pitch + format.columns) * sizeof(real);
}
