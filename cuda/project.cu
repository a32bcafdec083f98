// Gaussians onto the detector, and the adjoint. Attenuation adds, so nothing is sorted and there are no tiles.
// Each lane linearises the camera at one Gaussian; then the whole warp visits the 32 footprints in turn.
// The grid is (Gaussians / BLOCK, views).
#include "common.cuh"

struct Footprint {
    Shape shape;
    Vec ray, depth_axis, j0, j1, a0, a1;  // the rows of the Jacobian J, and of J L
    float near, x, y, xx, xy, yy, inverse, amplitude;
};

// What the other lanes need to know: q = a dx^2 + 2 b dx dy + c dy^2, and each channel's peak.
struct Patch {
    float x, y, a, b, c, weights[CHANNELS];
    Span columns, rows;
};

INLINE Footprint footprint(Shape shape, const float* camera, float blur, float norm) {
    Footprint f;
    const Vec m0 = vec_at(camera + 3), m1 = vec_at(camera + 6), m2 = vec_at(camera + 9);
    f.shape = shape, f.ray = shape.centre - vec_at(camera), f.depth_axis = m2;
    const Vec h = seen_by(camera, shape.centre);
    f.near = 1.f / h.z, f.x = h.x * f.near, f.y = h.y * f.near;
    f.j0 = f.near * (m0 - f.x * m2), f.j1 = f.near * (m1 - f.y * m2);
    f.a0 = times_factor(f.j0, shape), f.a1 = times_factor(f.j1, shape);
    f.xx = dot(f.a0, f.a0) + blur, f.xy = dot(f.a0, f.a1), f.yy = dot(f.a1, f.a1) + blur;
    f.inverse = 1.f / fmaxf(f.xx * f.yy - f.xy * f.xy, 1e-6f * f.xx * f.yy);
    f.amplitude = norm * camera[12] * f.near * f.near * f.near * sqrtf(dot(f.ray, f.ray) * f.inverse);
    return f;
}

// Publishes this thread's patch, an empty one past the table's end or behind the source, and returns its footprint.
INLINE Footprint lay_out(Patch* patches, const float* table, int count, const float* cameras, int rows, int columns,
                         float blur, float cut, float norm) {
    const index_t i = thread_number(), held = i < count ? i : count - 1;
    const Footprint f = footprint(load_shape(table, count, held), cameras + CAMERA * blockIdx.y, blur, norm);
    Patch& p = patches[threadIdx.x];
    p.x = f.x, p.y = f.y, p.a = f.yy * f.inverse, p.b = -f.xy * f.inverse, p.c = f.xx * f.inverse;
    p.columns = span(f.x, sqrtf(cut * f.xx), i < count && f.amplitude > 0.f ? columns : 0);
    p.rows = span(f.y, sqrtf(cut * f.yy), rows);
    for (int c = 0; c < CHANNELS; c++) p.weights[c] = f.amplitude * table[(index_t)(9 + c) * count + held];
    __syncwarp();
    return f;
}

KERNEL project(const float* table, const float* cameras, float* images, int count, int rows, int columns, float blur,
               float cut, float norm) {
    __shared__ Patch patches[BLOCK];
    lay_out(patches, table, count, cameras, rows, columns, blur, cut, norm);
    const index_t pixels = (index_t)rows * columns;
    const float low = __expf(-0.5f * cut);
    float* view = images + blockIdx.y * CHANNELS * pixels;
    for (int k = 0; k < WARP; k++) {
        const Patch p = patches[threadIdx.x / WARP * WARP + k];
        for (Walk at(p.columns.length); at.y < p.rows.length; at.advance()) {
            const int x = p.columns.first + at.x, y = p.rows.first + at.y;
            const float dx = x - p.x, dy = y - p.y, q = dx * (p.a * dx + 2.f * p.b * dy) + p.c * dy * dy;
            if (q >= cut) continue;
            const float value = __expf(-0.5f * q) - low;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++)
                if (p.weights[c] != 0.f) atomicAdd(view + c * pixels + y * columns + x, p.weights[c] * value);
        }
    }
}

// A footprint's products with each channel, and the first and second moments of the weighted cotangent under it.
struct Moments {
    float channels[CHANNELS], x, y, xx, xy, yy;
};

INLINE Shape chain_rule(const Footprint& f, const Moments& m, float value) {
    const float a = f.yy * f.inverse, b = -f.xy * f.inverse, c = f.xx * f.inverse;
    // Twice the gradient of the 2D covariance, then those of J L and of the centre.
    const float gxx = a * a * m.xx + 2.f * a * b * m.xy + b * b * m.yy - a * value;
    const float gxy = a * b * m.xx + (a * c + b * b) * m.xy + b * c * m.yy - b * value;
    const float gyy = b * b * m.xx + 2.f * b * c * m.xy + c * c * m.yy - c * value;
    const Vec g0 = gxx * f.a0 + gxy * f.a1, g1 = gxy * f.a0 + gyy * f.a1, depth = times_factor(f.depth_axis, f.shape);
    const Vec shift = (a * m.x + b * m.y - f.near * dot(g0, depth)) * f.j0
                      + (b * m.x + c * m.y - f.near * dot(g1, depth)) * f.j1;
    const Vec zoom = value / dot(f.ray, f.ray) * f.ray
                     - f.near * (3.f * value + dot(g0, f.a0) + dot(g1, f.a1)) * f.depth_axis;
    const Vec top = f.j0.x * g0 + f.j1.x * g1, middle = f.j0.y * g0 + f.j1.y * g1, bottom = f.j0.z * g0 + f.j1.z * g1;
    return {shift + zoom, top.x, middle.x, middle.y, bottom.x, bottom.y, bottom.z};
}

// Adds to `gradient`. The pixels are gathered in registers, so the only atomics are one for each view and parameter.
KERNEL project_adjoint(const float* table, const float* cameras, const float* cotangent, float* gradient, int count,
                       int rows, int columns, float blur, float cut, float norm) {
    __shared__ Patch patches[BLOCK];
    const Footprint f = lay_out(patches, table, count, cameras, rows, columns, blur, cut, norm);
    const index_t pixels = (index_t)rows * columns;
    const float low = __expf(-0.5f * cut);
    const float* view = cotangent + blockIdx.y * CHANNELS * pixels;
    Moments own = {};
    for (int k = 0; k < WARP; k++) {
        const Patch p = patches[threadIdx.x / WARP * WARP + k];
        if (!p.columns.length || !p.rows.length) continue;  // the whole warp agrees on this
        Moments m = {};
        for (Walk at(p.columns.length); at.y < p.rows.length; at.advance()) {
            const int x = p.columns.first + at.x, y = p.rows.first + at.y;
            const float dx = x - p.x, dy = y - p.y, q = dx * (p.a * dx + 2.f * p.b * dy) + p.c * dy * dy;
            if (q >= cut) continue;
            const float bell = __expf(-0.5f * q);
            float pull = 0.f;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) {
                const float g = view[c * pixels + y * columns + x];
                m.channels[c] += (bell - low) * g;
                pull += bell * p.weights[c] * g;
            }
            m.x += pull * dx, m.y += pull * dy;
            m.xx += pull * dx * dx, m.xy += pull * dx * dy, m.yy += pull * dy * dy;
        }
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) m.channels[c] = warp_sum(m.channels[c]);
        m.x = warp_sum(m.x), m.y = warp_sum(m.y), m.xx = warp_sum(m.xx), m.xy = warp_sum(m.xy), m.yy = warp_sum(m.yy);
        if (k == threadIdx.x % WARP) own = m;
    }

    const index_t i = thread_number();
    const Patch& mine = patches[threadIdx.x];
    if (!mine.columns.length || !mine.rows.length) return;
    float value = 0.f;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        value += mine.weights[c] * own.channels[c];
        atomicAdd(gradient + (index_t)(9 + c) * count + i, f.amplitude * own.channels[c]);
    }
    write_shape(gradient, count, i, chain_rule(f, own, value), Accumulate());
}
