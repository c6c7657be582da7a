// Adds up the partial results of a product whose depth was cut into slices, one quad to a thread.

KERNEL add_slices(int count, Divisor quads, int columns, INPUT(float, partials), int slices, int slice_size,
                  EPILOGUE_PARAMETERS) {
    if (get_global_id(0) >= count) return;
    int row = get_global_id(0);
    const int column = 4 * take_digit(&row, quads);
    SEEK(partials);
    partials += row * columns + column;
    float4 sums = 0;
#pragma unroll 4
    for (int slice = 0; slice < slices; slice++)
        sums += load_quad(partials + slice * slice_size, columns - column);
    finish(sums, row, column, columns - column, EPILOGUE_ARGUMENTS);
}
