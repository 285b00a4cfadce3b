/* The global average. A channel's record is its source channel (2 bytes), its gain (2), and the
 * zero points of the source and of the output. The sums so far follow the output pixels. */
KERNEL void run_average(const struct context *context, const struct layer *layer,
                        const struct step *step) {
    const struct layer *source = &context->layers[layer->sources->layer];
    const uint8_t *first_plane = get_row(context, layer->sources->layer, step->first_row);
    const uint8_t *record = layer->records;
    const uint32_t pixel_count = (uint32_t)source->height * source->width;
    uint8_t *out = context->scratch + layer->start, *sums = out + layer->channels;
    for (int32_t c = 0; c < layer->channels; c++, record += 6) {
        const uint8_t *in = first_plane + read_uint16(record) * source->plane_stride;
        uint32_t sum = step->first_row ? load_word(sums + 4 * c) : 0;
        for (int y = step->first_row; y < step->end_row; y++, in += source->row_stride) {
            const uint8_t *pixel = in, *const end = in + source->width;
#if HAS_DSP
            for (; pixel != in + (source->width & ~3); pixel += 4)
                sum = __usada8(load_word(pixel), 0, sum);
#endif
            while (pixel != end) sum += *pixel++;
        }
        store_word(sums + 4 * c, sum);
        const uint32_t mean = (sum / pixel_count << 8) + (sum % pixel_count << 8) / pixel_count;
        const int32_t scaled = ((int32_t)mean - 256 * record[4]) * (int32_t)read_uint16(record + 2);
        out[c] = (uint8_t)SATURATE(scaled + 65536 * record[5] + 32768, 16, 8);
    }
}
