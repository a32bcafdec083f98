// The voxel projector and the back-projector of FDK, in voxel indices.
// Volumes are (x, y, z) here and images (column, row), so a warp's lanes read along one line of memory.
// What is read has BORDER zeros around it, so that the inner loops test nothing, and is indexed with 32 bits.
#include "common.cuh"

constexpr int BORDER = 2;
constexpr int RUN = 8;  // voxels along y that one thread back-projects, which share each camera's loads

// A thread's place in a box (a, b, c). Lanes run along c, and a block's warps lie side by side along b.
// So a block reads a compact patch, and all blocks in flight read one band of the detector or the volume.
struct Place {
    int a, b, c;
};
INLINE Place this_place(int size_a, int size_b, int size_c) {
    const int lanes = min(size_c, WARP);
    const index_t line = thread_number() / lanes, plane = line / size_b;
    return {(int)(plane % size_a), (int)(line % size_b), (int)(plane / size_a * lanes + thread_number() % lanes)};
}

// The whole part and the fraction of 0 <= x < 2^23. Adding 2^23 finds them eight times as fast as a conversion does.
struct Cell {
    unsigned whole;
    float fraction;
};
INLINE Cell cell(float x) {
    const float shifted = __fadd_rd(x, 0x1p23f);
    return {__float_as_uint(shifted) - __float_as_uint(0x1p23f), x - (shifted - 0x1p23f)};
}

// Between data[at], data[at + pitch] and the value after each.
INLINE float bilinear(const float* data, unsigned at, unsigned pitch, float across, float along) {
    const float *p = data + at, *q = data + (at + pitch);
    const float a = p[0] + along * (p[1] - p[0]), b = q[0] + along * (q[1] - q[0]);
    return a + across * (b - a);
}

KERNEL backproject(const float* __restrict__ images, const float* __restrict__ cameras, float* volume, int views,
                   int rows, int columns, int nx, int ny, int nz) {
    const Place place = this_place((ny + RUN - 1) / RUN, nx, nz);
    const int x = place.b, y = place.a * RUN, z = place.c;
    if (z >= nz) return;
    const unsigned pitch = rows + 2 * BORDER;
    const float last_row = rows + BORDER, last_column = columns + BORDER;
    float sums[RUN] = {};
    for (int view = 0; view < views; view++) {
        const float* camera = cameras + CAMERA * view;
        const unsigned image = view * (columns + 2 * BORDER) * pitch;
        const Vec first = seen_by(camera, {(float)x, (float)y, (float)z}), step = {camera[4], camera[7], camera[10]};
#pragma unroll
        for (int k = 0; k < RUN; k++) {
            const Vec h = first + (float)k * step;
            const float near = h.z > 1e-9f ? __fdividef(1.f, h.z) : 0.f;
            const Cell column = cell(clamp(h.x * near + BORDER, 0.f, last_column));
            const Cell row = cell(clamp(h.y * near + BORDER, 0.f, last_row));
            sums[k] += near * near * bilinear(images, image + column.whole * pitch + row.whole, pitch, column.fraction, row.fraction);
        }
    }
#pragma unroll
    for (int k = 0; k < RUN; k++)
        if (y + k < ny) volume[((index_t)x * ny + y + k) * nz + z] += sums[k];
}

// Narrows [enter, leave] to the k for which start + k slope lies within a voxel of the `size` inside the border.
INLINE void narrow(float start, float slope, int size, float& enter, float& leave) {
    const float inverse = 1.f / (fabsf(slope) > 1e-9f ? slope : 1e-9f);
    const float a = (BORDER - 1 - start) * inverse, b = (BORDER + size - start) * inverse;
    enter = fmaxf(enter, fminf(a, b)), leave = fminf(leave, fmaxf(a, b));
}

// Joseph's method. `out` is (view, row, column).
KERNEL project_volume(const float* __restrict__ volume, const float* __restrict__ rays, float* out, int views, int rows,
                      int columns, int nx, int ny, int nz) {
    const Place place = this_place(views, columns, rows);
    const int view = place.a, column = place.b, row = place.c;
    if (row >= rows) return;
    const float* ray = rays + 12 * view;
    const Vec offset = (float)column * vec_at(ray + 6) + (float)row * vec_at(ray + 9);
    const Vec pixel = vec_at(ray) + offset + Vec{BORDER, BORDER, BORDER}, d = vec_at(ray + 3) + offset;
    const bool by_x = fabsf(d.x) > fabsf(d.y);
    const unsigned y_step = nz + 2 * BORDER, x_step = (ny + 2 * BORDER) * y_step;
    const unsigned plane_step = by_x ? x_step : y_step, side_step = by_x ? y_step : x_step;
    const unsigned last = (nx + 2 * BORDER) * x_step - side_step - 2;  // only the rounding of a steep ray could pass it
    const float inverse = 1.f / (by_x ? d.x : d.y), slope = (by_x ? d.y : d.x) * inverse, rise = d.z * inverse;
    const float along = by_x ? pixel.x : pixel.y, end = (by_x ? nx : ny) + BORDER;
    const float start = (by_x ? pixel.y : pixel.x) - along * slope, height = pixel.z - along * rise;
    float enter = BORDER, leave = end - 1.f, sum = 0.f;
    narrow(start, slope, by_x ? ny : nx, enter, leave);
    narrow(height, rise, nz, enter, leave);
    float k = ceilf(fminf(enter, end));
    const int stop = (int)fmaxf(leave, 0.f);
#pragma unroll 4
    for (int plane = (int)k; plane <= stop; plane++, k += 1.f) {
        const Cell side = cell(start + k * slope), z = cell(height + k * rise);
        const unsigned at = min(plane * plane_step + side.whole * side_step + z.whole, last);
        sum += bilinear(volume, at, side_step, side.fraction, z.fraction);
    }
    out[((index_t)view * rows + row) * columns + column] = sum * sqrtf(1.f + slope * slope + rise * rise);
}
