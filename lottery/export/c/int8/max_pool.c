/* Max pooling. The records are the size, stride and padding of the rows and of the columns, and
 * then each channel's source channel, all of 2 bytes. */

/* Returns the maximum of each of four pairs of bytes. */
INLINE uint32_t max_bytes(uint32_t a, uint32_t b) {
#if HAS_DSP
    return b + __uqsub8(a, b);
#else
    uint32_t result = 0;
    for (uint32_t mask = 255; mask; mask <<= 8) result |= ((a & mask) > (b & mask) ? a : b) & mask;
    return result;
#endif
}

/* Pools vertically and then horizontally, in a buffer whose padding repeats the edge pixel. */
KERNEL void run_max_pool(const struct context *context, const struct layer *layer,
                         const struct step *step) {
    const struct layer *source = &context->layers[layer->sources->layer];
    int32_t window[6];
    for (int i = 0; i < 6; i++) window[i] = (int32_t)read_uint16(layer->records + 2 * i);
    const int32_t width = source->width, row_stride = source->row_stride;
    uint8_t *const buffer = context->scratch + layer->workspace, *const line = buffer + window[5];
    for (int y = step->first_row; y < step->end_row; y++) {
        const int32_t start = y * window[1] - window[2], top = start < 0 ? 0 : start;
        const int32_t row_count = clamp_int32(start + window[0], 0, source->height) - top;
        uint8_t *out = get_row(context, step->layer, y);
        for (int32_t c = 0; c < layer->channels; c++, out += layer->plane_stride) {
            const uint8_t *in = get_row(context, layer->sources->layer, top) +
                                read_uint16(layer->records + 12 + 2 * c) * source->plane_stride;
            for (int32_t x = 0; x < width; x += 4) store_word(line + x, load_word(in + x));
            for (int32_t i = 1; i < row_count; i++) {
                in += row_stride;
                for (int32_t x = 0; x < width; x += 4)
                    store_word(line + x, max_bytes(load_word(line + x), load_word(in + x)));
            }
            for (int32_t x = 0; x < window[5]; x++) buffer[x] = line[0];
            for (int32_t x = 0; x < window[3]; x++) line[width + x] = line[width - 1];
            const int32_t size = window[3], stride = window[4], out_width = layer->width;
            for (int32_t x = 0; x <= (out_width - 1) * stride; x += 4) {
                uint32_t word = load_word(buffer + x);
                for (int32_t i = 1; i < size; i++)
                    word = max_bytes(word, load_word(buffer + x + i));
                store_word(buffer + x, word);
            }
            for (int32_t x = 0; x < out_width; x++) out[x] = buffer[x * stride];
        }
    }
}
