// How products, convolutions and norms end: the bias, the fused expression, and the store.
//
// The result is seen as a matrix with one column for each position along its last axis. An operand
// of the expression has the same shape, or is one row with a pitch of 0. The bias may be null, and then
// counts as -0, which changes no sum.

#define OPERAND_FIELDS(type, name, widen) ulong name##_offset; int name##_pitch;
#define LITERAL_FIELD(type, name) type name;

typedef struct {
    ulong y_offset;
    ulong bias_offset;
    int y_pitch;
    int complaint;
    OPERANDS(OPERAND_FIELDS)
    LITERALS(LITERAL_FIELD)
} Epilogue;

#define OPERAND_PARAMETER(type, name, widen) , global const type *name
#define OPERAND_ARGUMENT(type, name, widen) , name
#define EPILOGUE_PARAMETERS                                                           \
    Epilogue epilogue, global real *y, global const real *bias, global Report *report \
    OPERANDS(OPERAND_PARAMETER)
#define EPILOGUE_ARGUMENTS epilogue, y, bias, report OPERANDS(OPERAND_ARGUMENT)

#define SEEK_OPERAND(type, name, widen)   \
    FIND_BESIDE_RESULT(const type, name); \
    SEEK_BY(epilogue, name);
#define LOAD_OPERAND(type, name, widen)                \
    float4 name##_quads[MOST_ROWS];                    \
    _Pragma("unroll") for (int i = 0; i < height; i++) \
        name##_quads[i] = load_quad(name + (rows[i] * epilogue.name##_pitch + column), count);
#define LITERAL_ARGUMENT(type, name) , epilogue.name
#define LANE_x(type, name, widen) , name##_quads[i].x
#define LANE_y(type, name, widen) , name##_quads[i].y
#define LANE_z(type, name, widen) , name##_quads[i].z
#define LANE_w(type, name, widen) , name##_quads[i].w
#define EVALUATE(lane) expression(anchors.lane OPERANDS(LANE_##lane) LITERALS(LITERAL_ARGUMENT))

#define MOST_ROWS 8

// Ends the quads that start at `column` in `height` rows, of which only the first `existing` are stored.
// All are read, and before any is stored, so that their loads overlap.
HELPER void finish_rows(const float4 *sums, const int *rows, int height, int existing, int column, int count,
                        EPILOGUE_PARAMETERS) {
    if (count <= 0) return;
    const bool has_bias = bias;
    OPERANDS(SEEK_OPERAND)
    SEEK_BY(epilogue, y);
    SEEK_BY(epilogue, bias);
    OPERANDS(LOAD_OPERAND)
    const float4 biases = load_quad(bias + column, has_bias ? count : 0) * (has_bias ? 1.0f : -1.0f);
    float4 largest = 0;
#pragma unroll
    for (int i = 0; i < height; i++) {
        const float4 anchors = sums[i] + biases;
        const float4 result = (float4)(EVALUATE(x), EVALUATE(y), EVALUATE(z), EVALUATE(w));
        largest = largest_finite(largest, result);
        if (i < existing) store_quad(result, y + (rows[i] * epilogue.y_pitch + column), count);
    }
    check_range(largest, count, report, epilogue.complaint);
}

HELPER void finish(float4 sums, int row, int column, int count, EPILOGUE_PARAMETERS) {
    finish_rows(&sums, &row, 1, 1, column, count, EPILOGUE_ARGUMENTS);
}
