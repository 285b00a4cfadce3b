/* Written by lottery-search: $description. */

#ifndef MODEL_TICKET_H
#define MODEL_TICKET_H

#define MODEL_HEIGHT $height
#define MODEL_WIDTH $width
#define MODEL_CLASSES $classes
#define MODEL_SCRATCH_BYTES $scratch

#ifdef __cplusplus
extern "C" {
#endif

/* The class names in UTF-8, in the order of the logits. */
extern const char *const model_classes[MODEL_CLASSES];

/* Stretches a whole frame to an `image`, bilinearly and with antialiasing, as training did.
 * `rgb` has three bytes a pixel, red first, and `stride` bytes from one row to the next. */
void model_prepare(const unsigned char *rgb, int width, int height, int stride, float *image);

/* `image` is 3 x MODEL_HEIGHT x MODEL_WIDTH floats from 0 to 1: all red, all green, all blue.
 * `logits` receives MODEL_CLASSES floats. The index of the largest is the predicted class.
 * `scratch` is MODEL_SCRATCH_BYTES with any content and alignment. Each thread needs its own. */
void model_predict(const float *image, float *logits, void *scratch);

/* The same two functions for an `image` of MODEL_HEIGHT rows of MODEL_WIDTH pixels of three bytes,
 * red first. A frame of that size needs no preparation. */
void model_prepare_rgb(const unsigned char *rgb, int width, int height, int stride,
                       unsigned char *image);
void model_predict_rgb(const unsigned char *image, float *logits, void *scratch);

#ifdef __cplusplus
}
#endif

#endif
