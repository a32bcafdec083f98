// The sum over the spectrum, as a log-sum-exp, and its slopes. The grid is (pixels / BLOCK, views).
#include "common.cuh"

INLINE float log_signal(const float* line, const float* path) {
    float value = line[0];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) value -= line[1 + c] * path[c];
    return value;
}

KERNEL attenuate(const float* paths, const float* beam, float* out, float* slopes, int lines, int pixels) {
    const index_t pixel = thread_number(), first = (index_t)blockIdx.y * CHANNELS * pixels + pixel;
    if (pixel >= pixels) return;
    float path[CHANNELS], slope[CHANNELS] = {}, top = -3e38f, transmitted = 0.f;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) path[c] = paths[first + (index_t)c * pixels];
    for (int k = 0; k < lines; k++) top = fmaxf(top, log_signal(beam + k * (1 + CHANNELS), path));
    for (int k = 0; k < lines; k++) {
        const float* line = beam + k * (1 + CHANNELS);
        const float signal = __expf(log_signal(line, path) - top);
        transmitted += signal;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) slope[c] += signal * line[1 + c];
    }
    out[(index_t)blockIdx.y * pixels + pixel] = -top - logf(transmitted);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) slopes[first + (index_t)c * pixels] = slope[c] / transmitted;
}
