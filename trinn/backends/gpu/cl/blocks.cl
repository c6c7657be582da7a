// Packed weights, in the layout of `ops.BlockFormat`. A line holds a word of each of 16 columns, so a thread
// that reads a uint4 has a quad of columns, and the threads of a work-group read consecutive bytes.

#define PER_WORD (32 / BITS)

typedef struct {
    int depth;
    int columns;
    int blocks;
    int header_lines;
    float zero;
    Divisor code_lines;
} Format;

#define WEIGHTS Format format, TENSOR(const uint, words), global const float *table

#if HAS_TABLE
#define NUMBER(code) table[code]
#else
#define NUMBER(code) (float)(code)
#endif

// The first line of a block.
HELPER global const uint *find_block(global const uint *words, Format format, int column, int block) {
    const int lines = format.header_lines + format.code_lines.value;
    return words + ((column / 16 * format.blocks + block) * lines * 16 + column % 16);
}

// PER_WORD rows of a quad of columns.
typedef struct {
    float4 scales;
    float4 zeros;
    uint4 codes;
} Piece;

// `line` counts only the lines of codes.
HELPER Piece load_piece(global const uint *words, Format format, int column, int line) {
    const int within = take_digit(&line, format.code_lines);
    global const uint4 *block = (global const uint4 *)find_block(words, format, column, line);
    Piece piece;
    piece.scales = as_float4(block[0]);
    piece.zeros = format.header_lines == 2 ? as_float4(block[LINE_QUADS]) : (float4)format.zero;
    piece.codes = block[(format.header_lines + within) * LINE_QUADS];
    return piece;
}

HELPER float4 weights_at(Piece piece, int step, global const float *table) {
    const uint4 codes = (piece.codes >> (uint)(step * BITS)) & ((1u << BITS) - 1);
    const float4 numbers = (float4)(NUMBER(codes.x), NUMBER(codes.y), NUMBER(codes.z), NUMBER(codes.w));
    return (numbers - piece.zeros) * piece.scales;
}

#ifdef ROWS
HELPER ulong bytes_of(Format format) {
    return 64ul * ((format.columns + 15) / 16) * format.blocks *
           (format.header_lines + format.code_lines.value);
}
#else
// Writes `4 * quads` columns from `first` on, as a matrix of that pitch. A thread takes one piece.
KERNEL unpack_blocks(WEIGHTS, OUTPUT(real, y), int first, int quads) {
    SEEK(words);
    SEEK(y);
    const int line = get_global_id(0) / quads;
    const int column = get_global_id(0) % quads * 4;
    if (line * PER_WORD >= format.depth) return;
    const Piece piece = load_piece(words, format, first + column, line);
    for (int step = 0, row = line * PER_WORD; step < PER_WORD && row < format.depth; step++, row++)
        store_quad(weights_at(piece, step, table), y + (row * 4 * quads + column), 4);
}

// A thread gives one number. A bad index gives zeros, and a complaint if the launch has one.
KERNEL gather_blocks(WEIGHTS, INPUT(int, indices), int indices_are_long, OUTPUT(float, y), int count, CHECK) {
    if (get_global_id(0) >= count) return;
    SEEK(words);
    SEEK(indices);
    SEEK(y);
    const int slot = get_global_id(0) / format.depth;
    const int term = get_global_id(0) % format.depth;
    const long index = indices_are_long ? ((global const long *)indices)[slot] : indices[slot];
    float value = 0;
    if (index >= -format.columns && index < format.columns) {
        int line = term / PER_WORD;
        const int within = take_digit(&line, format.code_lines);
        global const uint *block =
            find_block(words, format, index < 0 ? index + format.columns : index, line);
        const uint word = block[(format.header_lines + within) * 16];
        const uint code = (word >> term % PER_WORD * BITS) & ((1u << BITS) - 1);
        const float zero = format.header_lines == 2 ? as_float(block[16]) : format.zero;
        value = (NUMBER(code) - zero) * as_float(block[0]);
    } else {
        complain(index, report, complaint);
    }
    y[get_global_id(0)] = value;
}
#endif
