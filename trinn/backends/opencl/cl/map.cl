// A scalar expression at every position of its broadcast operands, one position to a thread.
// RESULT is the output's storage type.

#define OPERAND_PARAMETER(type, name, load) , INPUT(type, name), Strides name##_strides
#define SEEK_OPERAND(type, name, load) SEEK(name);
#define READ_OPERAND(type, name, load) , load(name + offset_of(position, name##_strides))
#define LITERAL_PARAMETER(type, name) , type name
#define LITERAL_ARGUMENT(type, name) , name
#define EVALUATE expression(0 OPERANDS(READ_OPERAND) LITERALS(LITERAL_ARGUMENT))

KERNEL map(Shape shape, OUTPUT(RESULT, y), Strides y_strides
           OPERANDS(OPERAND_PARAMETER) LITERALS(LITERAL_PARAMETER), CHECK) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(y);
    OPERANDS(SEEK_OPERAND)
    const Position position = locate(get_global_id(0), shape);
    y += offset_of(position, y_strides);
#if HALF
    const float result = EVALUATE;
    check_range(largest_finite(0, result), 1, report, complaint);
    WRITE_REAL(result, y);
#else
    *y = EVALUATE;
#endif
}
