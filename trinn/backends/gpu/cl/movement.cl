// Kernels that move data without looking at it. A thread moves one UNIT, which is the widest type,
// up to 16 bytes, that the sizes and the alignment allow.

KERNEL copy(Shape shape, INPUT(UNIT, x), Strides x_strides, OUTPUT(UNIT, y), Strides y_strides) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(x);
    SEEK(y);
    const Position position = locate(get_global_id(0), shape);
    y[offset_of(position, y_strides)] = x[offset_of(position, x_strides)];
}

// A bad index gives zeros, since the kernels behind still run.
KERNEL gather(Shape shape, INPUT(UNIT, x), Strides x_strides, OUTPUT(UNIT, y), Strides y_strides,
              INPUT(int, indices), Strides index_strides, int indices_are_long,
              int size, int step, CHECK) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(x);
    SEEK(y);
    SEEK(indices);
    const Position position = locate(get_global_id(0), shape);
    const int slot = offset_of(position, index_strides);
    const long index = indices_are_long ? ((global const long *)indices)[slot] : indices[slot];
    UNIT value = 0;
    if (index >= -size && index < size) {
        value = x[offset_of(position, x_strides) + (int)(index < 0 ? index + size : index) * step];
    } else {
        complain(index, report, complaint);
    }
    y[offset_of(position, y_strides)] = value;
}

// The shape is [batch, heads, positions, depth], and `x` is the past. A bad count gives zeros.
KERNEL append(Shape shape, INPUT(UNIT, x), Strides x_strides, OUTPUT(UNIT, y), Strides y_strides,
              INPUT(UNIT, added), INPUT(long, counts), int past_length, int added_length, CHECK) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(x);
    SEEK(y);
    SEEK(added);
    SEEK(counts);
    const Position position = locate(get_global_id(0), shape);
    const int column = position.s0, place = position.s1, head = position.s2, row = position.s3;
    const long held = max(counts[row], 0L);
    UNIT value = 0;
    if (held > past_length) {
        complain(held, report, complaint);
    } else if (place < held) {
        value = x[offset_of(position, x_strides)];
    } else if (place < held + added_length) {
        const int sequence = row * shape.sizes[2].value + head;
        value = added[(sequence * added_length + place - (int)held) * shape.sizes[0].value + column];
    }
    y[offset_of(position, y_strides)] = value;
}

HELPER UNIT repeat(global const uchar *element, int element_size) {
    union {
        UNIT unit;
        uchar bytes[sizeof(UNIT)];
    } repeated;
#pragma unroll
    for (int i = 0; i < (int)sizeof(UNIT); i++) repeated.bytes[i] = element[i & (element_size - 1)];
    return repeated.unit;
}

HELPER int look_up_axis(int coordinate, global const int *tables, int table_start) {
    return table_start < 0 ? coordinate : tables[table_start + coordinate];
}

// Along each axis whose table start is not negative, a table says which input position each output
// position takes. An entry of -1 stands for `fill`.
KERNEL look_up(Shape shape, INPUT(UNIT, x), Strides x_strides, OUTPUT(UNIT, y), Strides y_strides,
               global const int *tables, Strides table_starts, INPUT(uchar, fill), int fill_size) {
    if (get_global_id(0) >= shape.count) return;
    SEEK(x);
    SEEK(y);
    const Position position = locate(get_global_id(0), shape);
#define SOURCE(axis) look_up_axis(position.axis, tables, table_starts.axis)
    const Position source = (Position)(SOURCE(s0), SOURCE(s1), SOURCE(s2), SOURCE(s3),
                                       SOURCE(s4), SOURCE(s5), SOURCE(s6), SOURCE(s7));
    y[offset_of(position, y_strides)] =
        any(source < 0) ? repeat(fill + fill_offset, fill_size) : x[offset_of(source, x_strides)];
}
