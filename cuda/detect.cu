// Blur and binning of intensities, one axis at a time, and the adjoint. The grid is (pixels written / BLOCK, views).
// Along an axis, bin i reads sample factor i + a - reach with tap a, and the samples at the ends are repeated.
#include "common.cuh"

struct Axis {
    const float* taps;
    int bins, factor, reach;

    // The value of bin i, where read(k) is sample k.
    template <class Read>
    INLINE float blur(int i, Read read) const {
        float sum = 0.f;
        for (int a = 0; a < factor + 2 * reach; a++)
            sum += taps[a] * read(min(max(factor * i + a - reach, 0), factor * bins - 1));
        return sum;
    }

    // The gradient for sample k, where read(i) is that for bin i.
    template <class Read>
    INLINE float spread(int k, Read read) const {
        const int last = min((k + reach) / factor, bins - 1);
        float sum = 0.f;
        for (int i = max(k - reach, 0) / factor; i <= last; i++) {
            const int tap = k + reach - factor * i, stop = k < factor * bins - 1 ? tap + 1 : factor + 2 * reach;
            float weight = 0.f;
            for (int a = k > 0 ? tap : 0; a < stop; a++) weight += taps[a];
            sum += weight * read(i);
        }
        return sum;
    }
};

// From depths, (view, factor rows, width), to light, (view, rows, width).
KERNEL detect_rows(const float* __restrict__ depths, const float* __restrict__ taps, float* light, int rows, int width,
                   int factor, int reach, float deepest) {
    const Pixel p = this_pixel(rows, width);
    if (!p.exists) return;
    const float* column = depths + (index_t)blockIdx.y * factor * rows * width + p.column;
    light[p.at] = Axis{taps, rows, factor, reach}.blur(p.row, [&](int k) {
        const float depth = column[k * width];
        return __expf(depth > deepest ? -deepest : -depth);
    });
}

// From (view, rows, factor columns) to (view, rows, columns).
KERNEL detect_columns(const float* __restrict__ light, const float* __restrict__ taps, float* out, int rows, int columns,
                      int factor, int reach) {
    const Pixel p = this_pixel(rows, columns);
    if (!p.exists) return;
    const float* row = light + (p.at - p.column) * factor;
    out[p.at] = Axis{taps, columns, factor, reach}.blur(p.column, [&](int k) { return row[k]; });
}

KERNEL detect_columns_adjoint(const float* __restrict__ cotangent, const float* __restrict__ taps, float* by_light,
                              int rows, int columns, int factor, int reach) {
    const Pixel p = this_pixel(rows, factor * columns);
    if (!p.exists) return;
    const float* row = cotangent + ((index_t)blockIdx.y * rows + p.row) * columns;
    by_light[p.at] = Axis{taps, columns, factor, reach}.spread(p.column, [&](int i) { return row[i]; });
}

KERNEL detect_rows_adjoint(const float* __restrict__ depths, const float* __restrict__ by_light,
                           const float* __restrict__ taps, float* gradient, int rows, int width, int factor, int reach,
                           float deepest) {
    const Pixel p = this_pixel(factor * rows, width);
    if (!p.exists) return;
    const float* column = by_light + (index_t)blockIdx.y * rows * width + p.column;
    const float sum = Axis{taps, rows, factor, reach}.spread(p.row, [&](int i) { return column[i * width]; });
    gradient[p.at] = depths[p.at] > deepest ? 0.f : -__expf(-depths[p.at]) * sum;
}
