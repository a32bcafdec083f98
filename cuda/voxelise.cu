// Gaussians onto a grid, and the adjoint. One warp takes one Gaussian, and works in voxel indices.
#include "common.cuh"

struct Symmetric {
    float xx, xy, yy, xz, yz, zz;
};
INLINE Vec operator*(const Symmetric& m, Vec v) {
    return {m.xx * v.x + m.xy * v.y + m.xz * v.z, m.xy * v.x + m.yy * v.y + m.yz * v.z, m.xz * v.x + m.yz * v.y + m.zz * v.z};
}

struct Blob {
    Shape shape;
    Symmetric precision;
    Span x, y, z;
    float amplitude, weights[CHANNELS];
};

struct Lattice {
    int nz, ny, nx;
    Vec origin;
    float voxel, blur, cut, norm;
};

INLINE Blob blob(const float* table, int count, index_t i, const Lattice& grid) {
    const Shape t = load_shape(table, count, i);
    const float k = 1.f / grid.voxel;
    const Shape s = {k * (t.centre - grid.origin), k * t.a, k * t.b, k * t.c, k * t.d, k * t.e, k * t.f};
    const float xx = s.a * s.a + grid.blur, xy = s.a * s.b, yy = s.b * s.b + s.c * s.c + grid.blur;
    const float xz = s.a * s.d, yz = s.b * s.d + s.c * s.e, zz = s.d * s.d + s.e * s.e + s.f * s.f + grid.blur;
    // Elimination keeps its digits on long, thin Gaussians, where cofactors would cancel.
    const float u = xy / xx, v = xz / xx, second = fmaxf(yy - u * xy, 1e-6f * yy), w = (yz - u * xz) / second;
    const float third = fmaxf(zz - v * xz - w * w * second, 1e-6f * zz), r = u * w - v;
    Blob b;
    b.shape = s;
    b.precision = {1.f / xx + u * u / second + r * r / third, -u / second - r * w / third, 1.f / second + w * w / third,
                   r / third, -w / third, 1.f / third};
    b.x = span(s.centre.x, sqrtf(grid.cut * xx), grid.nx);
    b.y = span(s.centre.y, sqrtf(grid.cut * yy), grid.ny);
    b.z = span(s.centre.z, sqrtf(grid.cut * zz), grid.nz);
    b.amplitude = grid.norm * k * k * k * rsqrtf(xx * second * third);
    for (int c = 0; c < CHANNELS; c++) b.weights[c] = b.amplitude * table[(index_t)(9 + c) * count + i];
    return b;
}

// Calls visit(voxel, P d, exp(-d P d / 2)) for this lane's share of the voxels inside the cut.
template <class Visit>
INLINE void each_voxel(const Blob& b, const Lattice& grid, Visit visit) {
    for (Walk at(b.x.length); at.y < b.y.length; at.advance())
        for (int z = b.z.first; z < b.z.first + b.z.length; z++) {
            const int x = b.x.first + at.x, y = b.y.first + at.y;
            const Vec d = Vec{(float)x, (float)y, (float)z} - b.shape.centre, pull = b.precision * d;
            const float q = dot(d, pull);
            if (q < grid.cut) visit(((index_t)z * grid.ny + y) * grid.nx + x, pull, __expf(-0.5f * q));
        }
}

KERNEL voxelise(const float* table, float* volumes, int count, int nz, int ny, int nx, float x0, float y0, float z0,
                float voxel, float blur, float cut, float norm) {
    const index_t i = thread_number() / WARP, voxels = (index_t)nz * ny * nx;
    if (i >= count) return;
    const Lattice grid = {nz, ny, nx, {x0, y0, z0}, voxel, blur, cut, norm};
    const Blob b = blob(table, count, i, grid);
    const float low = __expf(-0.5f * cut);
    each_voxel(b, grid, [&](index_t at, Vec, float bell) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) atomicAdd(volumes + c * voxels + at, b.weights[c] * (bell - low));
    });
}

KERNEL voxelise_adjoint(const float* table, const float* cotangent, float* gradient, int count, int nz, int ny, int nx,
                        float x0, float y0, float z0, float voxel, float blur, float cut, float norm) {
    const index_t i = thread_number() / WARP, voxels = (index_t)nz * ny * nx;
    if (i >= count) return;
    const Lattice grid = {nz, ny, nx, {x0, y0, z0}, voxel, blur, cut, norm};
    const Blob b = blob(table, count, i, grid);
    const float low = __expf(-0.5f * cut);
    float channels[CHANNELS] = {};
    Vec shift = {};
    Symmetric m = {};
    each_voxel(b, grid, [&](index_t at, Vec p, float bell) {
        float strength = 0.f;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            const float g = cotangent[c * voxels + at];
            channels[c] += (bell - low) * g;
            strength += bell * b.weights[c] * g;
        }
        const Vec s = strength * p;
        shift = shift + s;
        m.xx += s.x * p.x, m.xy += s.x * p.y, m.yy += s.y * p.y, m.xz += s.x * p.z, m.yz += s.y * p.z, m.zz += s.z * p.z;
    });

    float value = 0.f;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) value += b.weights[c] * (channels[c] = warp_sum(channels[c]));
    shift = {warp_sum(shift.x), warp_sum(shift.y), warp_sum(shift.z)};
    const Symmetric& p = b.precision;
    m = {warp_sum(m.xx) - value * p.xx, warp_sum(m.xy) - value * p.xy, warp_sum(m.yy) - value * p.yy,
         warp_sum(m.xz) - value * p.xz, warp_sum(m.yz) - value * p.yz, warp_sum(m.zz) - value * p.zz};
    if (threadIdx.x % WARP) return;
    const float k = 1.f / voxel;
    const Shape& s = b.shape;
    const Vec g0 = k * (m * Vec{s.a, s.b, s.d}), g1 = k * (m * Vec{0.f, s.c, s.e}), g2 = k * (m * Vec{0.f, 0.f, s.f});
    write_shape(gradient, count, i, {k * shift, g0.x, g0.y, g1.y, g0.z, g1.z, g2.z}, Assign());
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) gradient[(index_t)(9 + c) * count + i] = b.amplitude * channels[c];
}
