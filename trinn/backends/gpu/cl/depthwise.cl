// A convolution in which each channel has a window of its own.
//
// A thread has a quad of channels of RUN neighbouring pixels, whose windows are STRIDE apart and overlap, so
// it reads TAPS taps of each at once. The threads of a work-group lie above each other, and the cache serves
// the rows that they share. Here the outputs of `pixels.across` are runs, and a row of the result has `width`
// pixels.
// TAPS_DOWN is the window's height if all its rows are to be read at once, and else 0.

#define SPAN ((RUN - 1) * STRIDE + TAPS)

KERNEL depthwise(Pixels pixels, int width, TENSOR(const real, x), int x_pitch,
                 TENSOR(const real, weights), int tap_step, int channel_step, EPILOGUE_PARAMETERS) {
    SEEK(x);
    SEEK(weights);
    prefetch_tensor(weights,
                    pixels.down.taps.value * pixels.across.taps.value * pixels.channels * sizeof(real));
    await_inputs(true);
    int index = get_global_id(0);
    if (index >= pixels.count) return;
    const int channel = 4 * take_digit(&index, pixels.quads), count = pixels.channels - channel;
    const int top = take_digit(&index, pixels.down.output);
    const int left = RUN * take_digit(&index, pixels.across.output);
    const int image = index, taps_across = pixels.across.taps.value;
    x += channel;
    weights += channel * channel_step;

    float4 sums[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) sums[i] = 0;
#if TAPS_DOWN
#pragma unroll
#endif
    for (int down = 0; down < (TAPS_DOWN ? TAPS_DOWN : pixels.down.taps.value); down++) {
        const int row = window_start(top, pixels.down) + down * pixels.down.dilation;
        const bool has_row = is_inside(row, pixels.down);
        for (int first = 0; first < (TAPS == 1 ? taps_across : 1); first++) {
            const int column = window_start(left, pixels.across) + first * pixels.across.dilation;
            const int pixel = input_pixel(image, has_row ? row : 0, column, pixels);
            float4 values[SPAN];
#pragma unroll
            for (int i = 0; i < SPAN; i++) {
                const bool exists = has_row && is_inside(column + i, pixels.across);
                values[i] = load_quad(x + (pixel + i) * x_pitch, exists ? WHOLE_OR(count) : 0);
            }
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                global const real *own = weights + (down * taps_across + first + tap) * tap_step;
                const float4 factors = load_spaced_quad(own, channel_step, WHOLE_OR(count));
#pragma unroll
                for (int i = 0; i < RUN; i++) sums[i] += values[i * STRIDE + tap] * factors;
            }
        }
    }

    int rows[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++)
        rows[i] = (image * pixels.down.output.value + top) * width + min(left + i, width - 1);
    finish_rows(sums, rows, RUN, width - left, channel, WHOLE_OR(count), EPILOGUE_ARGUMENTS);
}
