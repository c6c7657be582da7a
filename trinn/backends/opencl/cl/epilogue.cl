// How products and convolutions end: the bias, the fused expression, and the store.
//
// The result is seen as a matrix with one column for each position along its last axis. An operand
// of the expression has the same shape, or is one row with a pitch of 0. The bias may be null.

#define OPERAND_PARAMETER(type, name, load) , TENSOR(const type, name), int name##_pitch
#define OPERAND_ARGUMENT(type, name, load) , name, name##_offset, name##_pitch
#define EPILOGUE_PARAMETERS \
    TENSOR(real, y), int y_pitch, TENSOR(const real, bias) \
    OPERANDS(OPERAND_PARAMETER) LITERALS(LITERAL_PARAMETER)
#define EPILOGUE_ARGUMENTS \
    y, y_offset, y_pitch, bias, bias_offset OPERANDS(OPERAND_ARGUMENT) LITERALS(LITERAL_ARGUMENT)

#define LOAD_OPERAND(type, name, load) \
    SEEK(name);                        \
    const float4 name##_quad = load_quad(name + row * name##_pitch + column, count);
#define LANE_x(type, name, load) , name##_quad.x
#define LANE_y(type, name, load) , name##_quad.y
#define LANE_z(type, name, load) , name##_quad.z
#define LANE_w(type, name, load) , name##_quad.w
#define EVALUATE(lane) expression(sums.lane OPERANDS(LANE_##lane) LITERALS(LITERAL_ARGUMENT))

// The quad of the result that starts at `row` and `column`.
HELPER float4 apply_epilogue(float4 sums, int row, int column, int count, EPILOGUE_PARAMETERS) {
    const int bias_count = bias ? count : 0;
    SEEK(bias);
    sums += load_quad(bias + column, bias_count);
    OPERANDS(LOAD_OPERAND)
    return (float4)(EVALUATE(x), EVALUATE(y), EVALUATE(z), EVALUATE(w));
}

HELPER void store_result(float4 result, int row, int column, int count, EPILOGUE_PARAMETERS) {
    SEEK(y);
    store_quad(result, y + row * y_pitch + column, count);
}

// Four quads, which are stored only once all are computed, so that their loads overlap.
HELPER void finish_block(const float4 *sums, int4 rows, int column, int4 counts, EPILOGUE_PARAMETERS) {
    const float4 first = apply_epilogue(sums[0], rows.x, column, counts.x, EPILOGUE_ARGUMENTS);
    const float4 second = apply_epilogue(sums[1], rows.y, column, counts.y, EPILOGUE_ARGUMENTS);
    const float4 third = apply_epilogue(sums[2], rows.z, column, counts.z, EPILOGUE_ARGUMENTS);
    const float4 fourth = apply_epilogue(sums[3], rows.w, column, counts.w, EPILOGUE_ARGUMENTS);
    store_result(first, rows.x, column, counts.x, EPILOGUE_ARGUMENTS);
    store_result(second, rows.y, column, counts.y, EPILOGUE_ARGUMENTS);
    store_result(third, rows.z, column, counts.z, EPILOGUE_ARGUMENTS);
    store_result(fourth, rows.w, column, counts.w, EPILOGUE_ARGUMENTS);
}

HELPER void finish(float4 sums, int row, int column, int count, EPILOGUE_PARAMETERS) {
    const float4 result = apply_epilogue(sums, row, column, count, EPILOGUE_ARGUMENTS);
    store_result(result, row, column, count, EPILOGUE_ARGUMENTS);
}
