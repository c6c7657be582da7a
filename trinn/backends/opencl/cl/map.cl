// A scalar expression at every position of its broadcast operands, one position to a thread.
// RESULT is the output's storage type, and STORE_RESULT the macro that writes one.

#define OPERAND_PARAMETER(type, name, load) , INPUT(type, name), Strides name##_strides
#define SEEK_OPERAND(type, name, load) SEEK(name);
#define READ_OPERAND(type, name, load) , load(name + offset_of(position, name##_strides))

KERNEL map(Shape shape, OUTPUT(RESULT, y), Strides y_strides
           OPERANDS(OPERAND_PARAMETER) LITERALS(LITERAL_PARAMETER)) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(y);
    OPERANDS(SEEK_OPERAND)
    const Position position = locate(get_global_id(0), shape);
    STORE_RESULT(expression(0 OPERANDS(READ_OPERAND) LITERALS(LITERAL_ARGUMENT)),
                 y + offset_of(position, y_strides));
}
