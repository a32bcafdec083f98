// The voxel projector and the back-projector of FDK, in voxel indices.
// Volumes are (x, y, z) here and images are read as (column, row), so a warp's lanes read along one line of memory.
#include "common.cuh"

// The bilinear value at (across, along) in `lines` lines, `pitch` apart and `length` long, with zeros all around.
INLINE float bilinear(const float* data, index_t pitch, int lines, int length, float across, float along) {
    if (!(across > -1.f && across < lines && along > -1.f && along < length)) return 0.f;
    const int i = (int)floorf(across), j = (int)floorf(along);
    const auto on_line = [&](int line) {
        if (line < 0 || line >= lines) return 0.f;
        const float* p = data + line * pitch;
        const float a = j >= 0 ? p[j] : 0.f, b = j + 1 < length ? p[j + 1] : 0.f;
        return a + (along - j) * (b - a);
    };
    const float a = on_line(i);
    return a + (across - i) * (on_line(i + 1) - a);
}

KERNEL backproject(const float* images, const float* cameras, float* volume, int views, int rows, int columns, int nx,
                   int ny, int nz) {
    const index_t at = thread_number();
    if (at >= (index_t)nx * ny * nz) return;
    const Vec point = {(float)(at / nz / ny), (float)(at / nz % ny), (float)(at % nz)};
    float sum = 0.f;
    for (int view = 0; view < views; view++) {
        const float* camera = cameras + 13 * view;
        const Vec ray = point - vec_at(camera);
        const float near = __fdividef(1.f, dot(vec_at(camera + 9), ray));
        const float column = dot(vec_at(camera + 3), ray) * near, row = dot(vec_at(camera + 6), ray) * near;
        if (near > 0.f) sum += near * near * bilinear(images + (index_t)view * rows * columns, rows, columns, rows, column, row);
    }
    volume[at] += sum;
}

// Narrows [enter, leave] to the k for which start + k slope lies between -1 and `size`.
INLINE void narrow(float start, float slope, int size, float& enter, float& leave) {
    const float inverse = 1.f / (fabsf(slope) > 1e-9f ? slope : 1e-9f);
    const float a = (-1.f - start) * inverse, b = (size - start) * inverse;
    enter = fmaxf(enter, fminf(a, b)), leave = fminf(leave, fmaxf(a, b));
}

// Joseph's method. The grid is (pixels / BLOCK, views), and `out` is (view, row, column).
KERNEL project_volume(const float* volume, const float* rays, float* out, int rows, int columns, int nx, int ny, int nz) {
    const int pixel = (int)thread_number(), column = pixel / rows, row = pixel % rows;
    if (column >= columns) return;
    const float* ray = rays + 12 * blockIdx.y;
    const Vec source = vec_at(ray), d = vec_at(ray + 3) + (float)column * vec_at(ray + 6) + (float)row * vec_at(ray + 9);
    const bool by_x = fabsf(d.x) > fabsf(d.y);
    const int planes = by_x ? nx : ny, side = by_x ? ny : nx;
    const index_t plane_step = by_x ? (index_t)ny * nz : nz, side_step = by_x ? nz : (index_t)ny * nz;
    const float inverse = 1.f / (by_x ? d.x : d.y), slope = (by_x ? d.y : d.x) * inverse, rise = d.z * inverse;
    const float along = by_x ? source.x : source.y;
    const float start = (by_x ? source.y : source.x) - along * slope, height = source.z - along * rise;
    float enter = 0.f, leave = planes - 1.f, sum = 0.f;
    narrow(start, slope, side, enter, leave);
    narrow(height, rise, nz, enter, leave);
    for (int k = (int)ceilf(fminf(enter, planes)); k <= leave; k++)
        sum += bilinear(volume + k * plane_step, side_step, side, nz, start + k * slope, height + k * rise);
    out[((index_t)blockIdx.y * rows + row) * columns + column] = sum * sqrtf(1.f + slope * slope + rise * rise);
}
