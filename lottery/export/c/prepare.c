/* Antialiased bilinear resizing: each output pixel is a mean weighted by a triangle filter. */

enum { CHUNK_COLUMNS = 256 }; /* Chunks keep stack use independent of the frame width. */

struct triangle_filter {
    int first, end;
    float centre, slope;
};

static struct triangle_filter create_filter(int output_index, int output_size, int input_size) {
    const float scale = (float)input_size / (float)output_size, radius = scale < 1 ? 1 : scale;
    const float centre = ((float)output_index + 0.5f) * scale;
    return (struct triangle_filter){clamp_int32((int)(centre - radius + 0.5f), 0, input_size),
                                    clamp_int32((int)(centre + radius + 0.5f), 0, input_size),
                                    centre - 0.5f, 1 / radius};
}

static float get_filter_weight(struct triangle_filter filter, int pixel) {
    const float weight = 1 - fabsf((float)pixel - filter.centre) * filter.slope;
    return weight > 0 ? weight : 0;
}

/* Writes row `y` of the resized frame to three planes that are `plane_size` floats apart. */
static void resize_row(const unsigned char *rgb, int width, int height, int stride, int y,
                       float *out, int plane_size) {
    const struct triangle_filter rows = create_filter(y, MODEL_HEIGHT, height);
    float total = 0, totals[MODEL_WIDTH] = {0};
    for (int c = 0; c < 3; c++) memset(out + c * plane_size, 0, sizeof totals);
    for (int row = rows.first; row < rows.end; row++) total += get_filter_weight(rows, row);
    for (int left = 0; left < width; left += CHUNK_COLUMNS) {
        const int right = clamp_int32(left + CHUNK_COLUMNS, 0, width);
        float line[3 * CHUNK_COLUMNS] = {0};
        for (int row = rows.first; row < rows.end; row++) {
            const unsigned char *source = rgb + (long long)row * stride + 3 * left;
            const float weight = get_filter_weight(rows, row) / total;
            for (int i = 0; i < 3 * (right - left); i++) line[i] += weight * source[i];
        }
        for (int x = 0; x < MODEL_WIDTH; x++) {
            const struct triangle_filter columns = create_filter(x, MODEL_WIDTH, width);
            const int end = clamp_int32(columns.end, left, right);
            float sums[4] = {0};
            for (int column = clamp_int32(columns.first, left, right); column < end; column++) {
                const float weight = get_filter_weight(columns, column);
                for (int c = 0; c < 3; c++) sums[c] += weight * line[3 * (column - left) + c];
                sums[3] += weight;
            }
            for (int c = 0; c < 3; c++) out[c * plane_size + x] += sums[c];
            totals[x] += sums[3];
        }
    }
    for (int c = 0; c < 3; c++)
        for (int x = 0; x < MODEL_WIDTH; x++) out[c * plane_size + x] /= 255 * totals[x];
}

void model_prepare(const unsigned char *rgb, int width, int height, int stride, float *image) {
    for (int y = 0; y < MODEL_HEIGHT; y++, image += MODEL_WIDTH)
        resize_row(rgb, width, height, stride, y, image, MODEL_HEIGHT * MODEL_WIDTH);
}

void model_prepare_rgb(const unsigned char *rgb, int width, int height, int stride,
                       unsigned char *image) {
    for (int y = 0; y < MODEL_HEIGHT; y++) {
        float row[3 * MODEL_WIDTH];
        resize_row(rgb, width, height, stride, y, row, MODEL_WIDTH);
        for (int x = 0; x < MODEL_WIDTH; x++)
            for (int c = 0; c < 3; c++) *image++ = round_to_byte(row[c * MODEL_WIDTH + x]);
    }
}
