// What all kernels share. cbct_splat/backends/protocol.py describes the arrays, and reference.py has the equations.
// The loader defines CHANNELS. Blocks are BLOCK threads in one dimension.

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

typedef long long index_t;
constexpr int WARP = 32;
constexpr int BLOCK = 128;
constexpr int CAMERA = 16;  // numbers in a row of ConeBeam.cameras()
constexpr unsigned WHOLE_WARP = 0xffffffffu;

INLINE index_t thread_number() { return (index_t)blockIdx.x * BLOCK + threadIdx.x; }

// A thread's pixel, on a grid of (pixels / BLOCK, views).
struct Pixel {
    int row, column;
    index_t at;
    bool exists;
};
INLINE Pixel this_pixel(int rows, int columns) {
    const int i = (int)thread_number();
    return {i / columns, i % columns, (index_t)blockIdx.y * rows * columns + i, i < rows * columns};
}

INLINE float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

// Every thread of the warp must call this, with the same address.
INLINE void add_warp_sum(float* address, float value) {
    value = warp_sum(value);
    if (threadIdx.x % WARP == 0) atomicAdd(address, value);
}

INLINE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

struct Vec {
    float x, y, z;
};
INLINE Vec operator+(Vec a, Vec b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE Vec operator-(Vec a, Vec b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
INLINE Vec operator*(float s, Vec a) { return {s * a.x, s * a.y, s * a.z}; }
INLINE float dot(Vec a, Vec b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE Vec vec_at(const float* p) { return {p[0], p[1], p[2]}; }

// A point's (column, row, 1) times its depth. It is not taken from the source, which float32 holds too coarsely.
INLINE Vec seen_by(const float* camera, Vec point) {
    return Vec{dot(vec_at(camera + 3), point), dot(vec_at(camera + 6), point), dot(vec_at(camera + 9), point)}
           + vec_at(camera + 13);
}

// The first nine rows of a table or of its gradient: a centre, and the factor [a 0 0; b c 0; d e f].
struct Shape {
    Vec centre;
    float a, b, c, d, e, f;
};

INLINE Shape load_shape(const float* table, index_t count, index_t i) {
    const float* p = table + i;
    return {{p[0], p[count], p[2 * count]},
            p[3 * count], p[4 * count], p[5 * count], p[6 * count], p[7 * count], p[8 * count]};
}

template <class Write>
INLINE void write_shape(float* table, index_t count, index_t i, Shape s, Write write) {
    const float rows[9] = {s.centre.x, s.centre.y, s.centre.z, s.a, s.b, s.c, s.d, s.e, s.f};
#pragma unroll
    for (int row = 0; row < 9; row++) write(table + row * count + i, rows[row]);
}

struct Assign {
    INLINE void operator()(float* address, float value) const { *address = value; }
};
struct Accumulate {
    INLINE void operator()(float* address, float value) const { atomicAdd(address, value); }
};

INLINE Vec times_factor(Vec v, Shape s) { return {v.x * s.a + v.y * s.b + v.z * s.d, v.y * s.c + v.z * s.e, v.z * s.f}; }

// The whole numbers within `reach` of `middle` that lie in [0, size).
struct Span {
    int first, length;
};
INLINE Span span(float middle, float reach, int size) {
    const int first = (int)clamp(ceilf(middle - reach), 0.f, size);
    return {first, max((int)clamp(floorf(middle + reach) + 1.f, 0.f, size) - first, 0)};
}

// A warp's walk over a box, WARP points at a time in reading order, without a division in the loop.
struct Walk {
    int x, y, width, step_x, step_y;
    INLINE Walk(int columns) : width(max(columns, 1)) {
        const int lane = threadIdx.x % WARP;
        x = lane % width, y = columns ? lane / width : 1 << 30;
        step_x = WARP % width, step_y = WARP / width;
    }
    INLINE void advance() {
        x += step_x, y += step_y;
        if (x >= width) x -= width, y++;
    }
};
