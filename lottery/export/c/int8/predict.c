/* Moves the rows that are still needed to the start of each plane. */
KERNEL void discard_rows(struct context *context, const struct layer *layer,
                         const struct step *step) {
    const int32_t kept_bytes = (step->first_row - step->first_stored_row) * layer->row_stride;
    if (step->first_row && kept_bytes) {
        const uint8_t *kept = get_row(context, step->layer, step->first_stored_row);
        uint8_t *plane = context->scratch + layer->start;
        const uint32_t plane_stride = layer->plane_stride;
        for (int32_t left = kept == plane ? 0 : layer->channels; left; left--) {
            copy_bytes(plane, kept, kept_bytes);
            plane += plane_stride, kept += plane_stride;
        }
    }
    context->first_stored_rows[step->layer] = step->first_stored_row;
}

/* Writes each channel's zero point to `row_count` runs of `count` bytes, from `first` on. */
KERNEL void fill_padding(const struct layer *layer, uint8_t *first, int32_t count,
                         int32_t row_count) {
    const uint8_t *zero_points = layer->zero_points;
    const uint32_t plane_stride = layer->plane_stride;
    const uint32_t byte_count = layer->channels * plane_stride;
    for (int32_t y = 0; y < row_count; y++, first += layer->row_stride) {
        for (uint8_t *byte = first; byte != first + count; byte++) {
            const uint8_t *zero_point = zero_points;
            if (zero_points)
                for (uint32_t i = 0; i != byte_count; i += plane_stride) byte[i] = *zero_point++;
            else
                for (uint32_t i = 0; i != byte_count; i += plane_stride) byte[i] = 0;
        }
    }
}

KERNEL void run_network(struct context *context, float *logits, void *memory) {
    context->scratch = (uint8_t *)memory + (4 - (uintptr_t)memory % 4) % 4;
    context->layers = layers;
    for (const struct step *step = steps; step != steps + sizeof steps / sizeof *steps; step++) {
        const struct layer *layer = &layers[step->layer];
        discard_rows(context, layer, step);
        layer->run(context, layer, step);
        const int32_t row_stride = layer->row_stride, padding = row_stride - layer->width;
        if (!step->first_row)
            fill_padding(layer, context->scratch + layer->start - padding,
                         padding + layer->top_padding * row_stride, 1);
        if (padding)
            fill_padding(layer, get_row(context, step->layer, step->first_row) + layer->width,
                         padding, step->end_row - step->first_row);
        if (layer->bottom_padding && step->end_row == layer->height)
            fill_padding(layer, get_row(context, step->layer, layer->height),
                         layer->bottom_padding * row_stride, 1);
    }
    const uint8_t *totals = get_row(context, LAYER_COUNT - 1, 0);
    for (int c = 0; c < MODEL_CLASSES; c++)
        logits[c] = (float)(int32_t)load_word(totals + 4 * c) * logit_scales[c];
}

void model_predict_rgb(const unsigned char *image, float *logits, void *scratch) {
    struct context context;
    context.image = image, context.load_pixels = load_bytes;
    run_network(&context, logits, scratch);
}

void model_predict(const float *image, float *logits, void *scratch) {
    struct context context;
    context.image = image, context.load_pixels = load_floats;
    run_network(&context, logits, scratch);
}
