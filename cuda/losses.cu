// The losses with their gradients. Each adds to `loss`. For images the grid is (pixels / BLOCK, views).
#include "common.cuh"

// Adds `weight` times Huber's function of `value` to `loss`, and returns `weight` times its slope.
INLINE float huber(float value, float knee, float weight, float& loss) {
    const float slope = clamp(value / knee, -1.f, 1.f);
    loss += weight * slope * (value - 0.5f * knee * slope);
    return weight * slope;
}

KERNEL misfit(const float* predicted, const float* measured, const float* weights, float* loss, float* gradient,
              int rows, int columns, float knee, float sharpness, float ceiling) {
    const Pixel p = this_pixel(rows, columns);
    const auto weight = [&](index_t at) { return measured[at] >= ceiling && predicted[at] > measured[at] ? 0.f : weights[at]; };
    const auto residual = [&](index_t at) { return weight(at) * (predicted[at] - measured[at]); };
    float value = 0.f;
    if (p.exists) {
        const float here = residual(p.at);
        const int steps[4] = {p.column > 0 ? -1 : 0, p.column + 1 < columns ? 1 : 0,
                              p.row > 0 ? -columns : 0, p.row + 1 < rows ? columns : 0};
        float slope = huber(here, knee, 1.f, value);
#pragma unroll
        for (int k = 0; k < 4; k++) slope += 2.f * huber(here - residual(p.at + steps[k]), knee, 0.5f * sharpness, value);
        gradient[p.at] = weight(p.at) * slope;
    }
    add_warp_sum(loss + blockIdx.y, value);
}

// Calls visit(index, weight) for the pixels of the image that lie in the window around `p`.
template <class Visit>
INLINE void each_in_window(Pixel p, int rows, int columns, const float* taps, int radius, Visit visit) {
    for (int y = max(-radius, -p.row); y <= min(radius, rows - 1 - p.row); y++)
        for (int x = max(-radius, -p.column); x <= min(radius, columns - 1 - p.column); x++)
            visit(p.at + y * columns + x, taps[radius + y] * taps[radius + x]);
}

// `partials` gets three numbers a pixel: SSIM's slopes along the window's mean of a, of a^2 / 2 and of a b.
KERNEL ssim_windows(const float* a, const float* b, const float* taps, float* loss, float* partials, int rows,
                    int columns, int radius, float c1, float c2) {
    const Pixel p = this_pixel(rows, columns);
    float value = 0.f;
    if (p.exists) {
        float mean_a = 0.f, mean_b = 0.f, squares = 0.f, product = 0.f;
        each_in_window(p, rows, columns, taps, radius, [&](index_t at, float w) {
            mean_a += w * a[at], mean_b += w * b[at];
            squares += w * (a[at] * a[at] + b[at] * b[at]), product += w * a[at] * b[at];
        });
        const float means = mean_a * mean_a + mean_b * mean_b, brightness = means + c1, contrast = squares - means + c2;
        const float luminance = (2.f * mean_a * mean_b + c1) / brightness;
        const float structure = (2.f * (product - mean_a * mean_b) + c2) / contrast;
        const float by_product = 2.f * luminance / contrast, by_square = -by_product * structure;
        float* out = partials + 3 * p.at;
        out[0] = 2.f * structure * (mean_b - luminance * mean_a) / brightness - by_product * mean_b - by_square * mean_a;
        out[1] = by_square, out[2] = by_product;
        value = 1.f - luminance * structure;
    }
    add_warp_sum(loss + blockIdx.y, value);
}

KERNEL ssim_gradient(const float* a, const float* b, const float* taps, const float* partials, float* gradient,
                     int rows, int columns, int radius) {
    const Pixel p = this_pixel(rows, columns);
    if (!p.exists) return;
    Vec sum = {};
    each_in_window(p, rows, columns, taps, radius, [&](index_t at, float w) { sum = sum + w * vec_at(partials + 3 * at); });
    gradient[p.at] = -dot(sum, {1.f, a[p.at], b[p.at]});
}

KERNEL variation(const float* volume, float* loss, float* gradient, int nz, int ny, int nx) {
    const index_t at = thread_number();
    float value = 0.f;
    if (at < (index_t)nz * ny * nx) {
        const int x = at % nx, y = at / nx % ny, z = at / nx / ny;
        const int steps[6] = {x > 0 ? -1 : 0, x + 1 < nx ? 1 : 0, y > 0 ? -nx : 0, y + 1 < ny ? nx : 0,
                              z > 0 ? -nx * ny : 0, z + 1 < nz ? nx * ny : 0};
        float slope = 0.f;
#pragma unroll
        for (int k = 0; k < 6; k++) {
            const float step = volume[at] - volume[at + steps[k]];
            value += 0.5f * fabsf(step), slope += (step > 0.f) - (step < 0.f);
        }
        gradient[at] = slope;
    }
    add_warp_sum(loss, value);
}
