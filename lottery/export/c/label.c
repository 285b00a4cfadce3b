/* A program that labels each image on standard input. The images are binary PPM, as Pillow and
 * ffmpeg write it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#ifndef MODEL_TICKET_H /* This is also compiled as a separate file. */
#include "model.h"
#endif

static int read_ppm_image(float *image) {
    int width, height, max_value;
    if (scanf("P6 %5d %5d %5d%*c", &width, &height, &max_value) != 3) return 0;
    if (width < 1 || height < 1 || max_value != 255) return 0;
    unsigned char *rgb = calloc(height, 3 * width);
    int is_complete = rgb && fread(rgb, 3 * width, height, stdin) == (size_t)height;
    if (is_complete) model_prepare(rgb, width, height, 3 * width, image);
    free(rgb);
    return is_complete;
}

int main(void) {
    static unsigned char scratch[MODEL_SCRATCH_BYTES];
    static float image[3 * MODEL_HEIGHT * MODEL_WIDTH], logits[MODEL_CLASSES];
    while (ungetc(getchar(), stdin) != EOF) {
        if (!read_ppm_image(image)) {
            fputs("The input is not a complete PPM image in 8-bit colour.\n", stderr);
            return 2;
        }
        model_predict(image, logits, scratch);
        int best_index = 0;
        float total = 0;
        for (int i = 0; i < MODEL_CLASSES; i++) best_index = logits[i] > logits[best_index] ? i : best_index;
        for (int i = 0; i < MODEL_CLASSES; i++) total += expf(logits[i] - logits[best_index]);
        printf("%s\t%.1f%%\n", model_classes[best_index], 100 / total);
        fflush(stdout);
    }
    return 0;
}
