/* Exactly one of `image` and `rgb` is not NULL. */
static void run_network(const float *image, const unsigned char *rgb, float *logits, void *memory) {
    float *scratch = (float *)(void *)((char *)memory + (64 - (uintptr_t)memory % 64) % 64);
    (void)image, (void)rgb; /* They are unused if pruning removed every path from the input. */
$calls
}

void model_predict(const float *image, float *logits, void *scratch) {
    run_network(image, NULL, logits, scratch);
}

void model_predict_rgb(const unsigned char *image, float *logits, void *scratch) {
    run_network(NULL, image, logits, scratch);
}
