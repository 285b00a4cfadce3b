/* Convolutions, linear layers and residual additions. An output channel's record is:
 *   its bias (4 bytes), whose lowest byte is also the multiplier of the first source's weights;
 *   if the activation has them, its parameter (2) and the zero point (1);
 *   for each source, its multiplier unless it is the first, and a number of entries, as a sum of
 *   bytes that ends with one below 255;
 *   those entries: an int8 weight, and the gap to the next source channel (1 byte). If the source
 *   has taps, that byte has the tap's index in its low `tap_bits`, and above them the gap plus 1,
 *   or 0 if the gap is in a third byte. */

struct cursor {
    uint32_t offset, plane_stride;
    const int32_t *taps;
    uint32_t tap_bits, tap_mask;
    uint32_t keeps_offset;
};

/* Expands one channel's entries to 32-bit offsets and 16-bit weights. Returns the next record. */
KERNEL const uint8_t *decode_terms(const uint8_t *record, struct cursor *cursor,
                                   const struct cursor *cursors_end, struct tile_job *job) {
    int32_t multiplier = job->bias & 255;
    uint32_t *offsets = job->offsets;
    int16_t *weights = job->weights;
    for (; cursor != cursors_end; multiplier = ++cursor != cursors_end ? *record++ : 0) {
        const uint32_t *end = offsets + *record;
        while (*record++ == 255) end += *record;
        if (offsets == end) continue;
        const uint32_t plane_stride = cursor->plane_stride;
        uint32_t offset = cursor->offset;
        if (cursor->taps) {
            const int32_t *const taps = cursor->taps;
            const uint32_t tap_bits = cursor->tap_bits, tap_mask = cursor->tap_mask;
            do {
                *weights++ = (int16_t)(*(const int8_t *)record++ * multiplier);
                const uint32_t code = *record++;
                int32_t gap = (int32_t)(code >> tap_bits) - 1;
                if (gap < 0) gap = *record++;
                offset += (uint32_t)gap * plane_stride;
                *offsets++ = offset + (uint32_t)taps[code & tap_mask];
            } while (offsets != end);
        } else {
            do {
                *weights++ = (int16_t)(*(const int8_t *)record++ * multiplier);
                *offsets++ = offset += *record++ * plane_stride;
            } while (offsets != end);
        }
        if (cursor->keeps_offset) cursor->offset = offset;
    }
    if (offsets == job->offsets) *offsets++ = 0, *weights++ = 0;
    if (((uintptr_t)offsets ^ (uintptr_t)job->offsets) & 4) *offsets++ = 0, *weights = 0;
    job->offsets_end = offsets;
    return record;
}

/* Sets the geometry of `job`. Returns 0 if it writes directly to the layer's planes. Otherwise its
 * tiles overhang the rows, and it writes to a buffer whose row stride is returned. */
INLINE int32_t plan_tiles(struct tile_job *job, const struct layer *layer, int32_t row_count,
                          int32_t in_stride) {
    const int32_t width = layer->width, tiled_width = (width + 3) & ~3;
    const int is_direct = tiled_width == width;
    const int32_t out_stride = is_direct ? layer->row_stride : tiled_width;
    if (layer->column_step == 1 && width <= in_stride && in_stride <= tiled_width &&
        out_stride == tiled_width) {
        /* All rows run as one, which takes fewer tiles. */
        job->width = ((row_count - 1) * in_stride + width + 3) & ~3, job->row_count = 1;
        return is_direct ? 0 : in_stride;
    }
    job->width = tiled_width, job->row_count = row_count;
    job->in_row_gap = in_stride - tiled_width * layer->column_step;
    job->out_row_gap = out_stride - tiled_width;
    return is_direct ? 0 : out_stride;
}

KERNEL void run_sum(const struct context *context, const struct layer *layer,
                    const struct step *step) {
    struct cursor cursors[MAX_SOURCE_COUNT], *cursors_end = cursors;
    int32_t in_stride = 0;
    for (int i = 0; i < layer->source_count; i++) {
        const struct source *source = &layer->sources[i];
        const struct layer *in = &context->layers[source->layer];
        const uint32_t row =
            get_row_offset(context, source->layer, step->first_row * layer->row_step);
        const uint32_t tap_mask = (1u << source->tap_bits) - 1;
        *cursors_end++ = (struct cursor){row + (uint32_t)source->offset, in->plane_stride,
                                         source->taps, source->tap_bits, tap_mask,
                                         source->keeps_cursor};
        in_stride = in->row_stride * layer->row_step;
    }
    uint8_t *const workspace = context->scratch + layer->workspace;
    uint8_t *const buffer = workspace + 6 * layer->term_capacity;
    struct tile_job job;
    job.in = context->scratch;
    job.offsets = (uint32_t *)(void *)workspace;
    job.weights = (int16_t *)(void *)(workspace + 4 * layer->term_capacity);
    job.parameter = job.output_offset = 0;
    const int32_t row_count = step->end_row - step->first_row;
    const int32_t buffer_stride = plan_tiles(&job, layer, row_count, in_stride);
    uint8_t *out = get_row(context, step->layer, step->first_row);
    const uint8_t *record = layer->records;
    for (int32_t left = layer->channels; left; left--, out += layer->plane_stride) {
        job.bias = read_int32(record);
        record += 4;
        if (layer->has_parameters) {
            job.parameter = (int32_t)read_uint16(record);
            job.output_offset = 128 * record[2] + 64;
            record += 3;
        }
        record = decode_terms(record, cursors, cursors_end, &job);
        job.out = buffer_stride ? buffer : out;
        layer->compute_tiles(&job);
        for (int32_t y = 0; buffer_stride && y < row_count; y++)
            copy_bytes(out + y * layer->row_stride, buffer + y * buffer_stride, layer->width);
    }
}
