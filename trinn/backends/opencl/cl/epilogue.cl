// How products and convolutions end: the bias, the fused expression, and the store.
//
// The result is seen as a matrix with one column for each position along its last axis. An operand
// of the expression has the same shape, or is one row with a pitch of 0. The bias may be null.

#define OPERAND_PARAMETER(type, name, load) , TENSOR(const type, name), int name##_pitch
#define OPERAND_ARGUMENT(type, name, load) , name, name##_offset, name##_pitch
#define EPILOGUE_PARAMETERS \
    TENSOR(float, y), int y_pitch, TENSOR(const float, bias) \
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

HELPER void finish(float4 sums, int row, int column, int count, EPILOGUE_PARAMETERS) {
    const float4 result = apply_epilogue(sums, row, column, count, EPILOGUE_ARGUMENTS);
    store_result(result, row, column, count, EPILOGUE_ARGUMENTS);
}
