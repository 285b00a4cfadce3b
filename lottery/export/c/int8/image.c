/* The first layer: the image as planes. Each image row becomes COLUMN_PHASES rows, of every n-th
 * pixel, so that a strided convolution reads consecutive bytes. */

enum { IMAGE_ROW_BYTES = MODEL_WIDTH / COLUMN_PHASES };

KERNEL void load_bytes(const void *image, int channel, int32_t first, uint8_t *out) {
    const uint8_t *pixels = (const uint8_t *)image + 3 * first + channel;
    for (int32_t x = 0; x < IMAGE_ROW_BYTES; x++) out[x] = pixels[3 * COLUMN_PHASES * x];
}

KERNEL void load_floats(const void *image, int channel, int32_t first, uint8_t *out) {
    const float *pixels = (const float *)image + channel * MODEL_HEIGHT * MODEL_WIDTH + first;
    for (int32_t x = 0; x < IMAGE_ROW_BYTES; x++) out[x] = round_to_byte(pixels[COLUMN_PHASES * x]);
}

KERNEL void run_image(const struct context *context, const struct layer *layer,
                      const struct step *step) {
    for (int32_t y = step->first_row; y < step->end_row; y++) {
        const int32_t first = y / COLUMN_PHASES * MODEL_WIDTH + y % COLUMN_PHASES;
        for (int c = 0; c < 3; c++)
            context->load_pixels(context->image, c, first,
                                 get_row(context, step->layer, y) + c * layer->plane_stride);
    }
}
