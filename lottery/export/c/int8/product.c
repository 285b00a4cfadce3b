/* The product of a map and a gate, which is a map too or one pixel. A channel's record is the
 * channels of both (2 bytes each), its gain (2), and the zero points of both and of the output. */
KERNEL void run_product(const struct context *context, const struct layer *layer,
                        const struct step *step) {
    const int source_index = layer->sources[0].layer, gate_index = layer->sources[1].layer;
    const struct layer *source = &context->layers[source_index];
    const struct layer *gate = &context->layers[gate_index];
    const int is_scalar = gate->height == 1 && gate->width == 1;
    const uint8_t *first_plane = get_row(context, source_index, step->first_row);
    const uint8_t *first_gates = get_row(context, gate_index, is_scalar ? 0 : step->first_row);
    const uint8_t *record = layer->records;
    for (int32_t c = 0; c < layer->channels; c++, record += 9) {
        const uint8_t *in = first_plane + read_uint16(record) * source->plane_stride;
        const uint8_t *gates = first_gates + read_uint16(record + 2) * gate->plane_stride;
        uint8_t *out = get_row(context, step->layer, step->first_row) + c * layer->plane_stride;
        const int32_t gain = (int32_t)read_uint16(record + 4), width = layer->width;
        const int32_t zero = record[6], gate_zero = record[7], bias = 65536 * record[8] + 32768;
        const int32_t factor = (*gates - gate_zero) * gain, scalar_bias = bias - zero * factor;
        for (int y = step->first_row; y < step->end_row; y++) {
            if (is_scalar) {
                for (int32_t x = 0; x < width; x++)
                    out[x] = (uint8_t)SATURATE(in[x] * factor + scalar_bias, 16, 8);
            } else {
                for (int32_t x = 0; x < width; x++) {
                    const int32_t product = (in[x] - zero) * (gates[x] - gate_zero);
                    out[x] = (uint8_t)SATURATE(product * gain + bias, 16, 8);
                }
                gates += gate->row_stride;
            }
            in += source->row_stride, out += layer->row_stride;
        }
    }
}
