// One Adam step in each Gaussian's own frame: centre + L d, L (I + E), and weights times exp(m).
#include "common.cuh"

KERNEL adam_step(float* table, const float* gradient, float* state, int count, float centre_rate, float shape_rate,
                 float mass_rate, float beta1, float beta2, float epsilon, float smallest, float largest) {
    const index_t i = thread_number(), n = count;
    if (i >= n) return;
    const Shape s = load_shape(table, n, i), g = load_shape(gradient, n, i);
    float by_mass = 0.f;
    for (int c = 9; c < 9 + CHANNELS; c++) by_mass += table[c * n + i] * gradient[c * n + i];
    const Vec by_shift = times_factor(g.centre, s), by_first = times_factor({g.a, g.b, g.d}, s);
    float move[10] = {by_shift.x, by_shift.y, by_shift.z, by_first.x, by_first.y, s.c * g.c + s.e * g.e,
                      by_first.z, s.f * g.e, s.f * g.f, by_mass};
    const float per_mass = 1.f / table[9 * n + i];
#pragma unroll
    for (int k = 0; k < 10; k++) {
        const float local = move[k] * per_mass;
        const float mean = beta1 * state[k * n + i] + (1.f - beta1) * local;
        const float square = beta2 * state[(10 + k) * n + i] + (1.f - beta2) * local * local;
        state[k * n + i] = mean, state[(10 + k) * n + i] = square;
        move[k] = -(k < 3 ? centre_rate : k < 9 ? shape_rate : mass_rate) * mean / (sqrtf(square) + epsilon);
    }

    const Vec shift = {s.a * move[0], s.b * move[0] + s.c * move[1], s.d * move[0] + s.e * move[1] + s.f * move[2]};
    const float ea = expf(move[3]), ec = expf(move[5]), ef = expf(move[8]), growth = expf(move[9]);
    Vec top = {fmaxf(s.a * ea, smallest), 0.f, 0.f}, middle = {s.b * ea + s.c * move[4], fmaxf(s.c * ec, smallest), 0.f};
    Vec bottom = {s.d * ea + s.e * move[4] + s.f * move[6], s.e * ec + s.f * move[7], fmaxf(s.f * ef, smallest)};
    const auto bounded = [&](Vec row) { return fminf(largest * rsqrtf(dot(row, row)), 1.f) * row; };
    top = bounded(top), middle = bounded(middle), bottom = bounded(bottom);
    write_shape(table, n, i, {s.centre + shift, top.x, middle.x, middle.y, bottom.x, bottom.y, bottom.z}, Assign());
    for (int c = 9; c < 9 + CHANNELS; c++) table[c * n + i] *= growth;
}
