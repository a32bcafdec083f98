// The two halves of a total-variation denoising step. `flux` is (3, nz + 1, ny + 1, nx + 1), with faces of zeros first.
#include "common.cuh"

struct Voxel {
    int x, y, z;
    index_t at, in_flux, flux_row, flux_slice, flux_size;
};
INLINE Voxel this_voxel(int nz, int ny, int nx) {
    const index_t at = thread_number(), row = nx + 1, slice = row * (ny + 1);
    const int x = at % nx, y = at / nx % ny, z = at / nx / ny;
    return {x, y, z, at, (z + 1) * slice + (y + 1) * row + x + 1, row, slice, slice * (nz + 1)};
}

KERNEL denoise_primal(const float* noisy, const float* flux, float* volume, int nz, int ny, int nx) {
    const Voxel v = this_voxel(nz, ny, nx);
    if (v.z >= nz) return;
    const float *fz = flux + v.in_flux, *fy = fz + v.flux_size, *fx = fy + v.flux_size;
    volume[v.at] = fmaxf(noisy[v.at] + fz[0] - fz[-v.flux_slice] + fy[0] - fy[-v.flux_row] + fx[0] - fx[-1], 0.f);
}

KERNEL denoise_dual(const float* volume, float* flux, int nz, int ny, int nx, float strength, float edge) {
    const Voxel v = this_voxel(nz, ny, nx);
    if (v.z >= nz) return;
    const float* here = volume + v.at;
    const Vec slope = {here[v.x + 1 < nx] - *here, here[v.y + 1 < ny ? nx : 0] - *here, here[v.z + 1 < nz ? nx * ny : 0] - *here};
    float *fz = flux + v.in_flux, *fy = fz + v.flux_size, *fx = fy + v.flux_size;
    const Vec moved = Vec{*fx, *fy, *fz} + 0.125f * slope;
    const float bound = strength * edge / (edge + sqrtf(dot(slope, slope)));
    const Vec kept = bound / fmaxf(sqrtf(dot(moved, moved)), bound) * moved;
    *fx = kept.x, *fy = kept.y, *fz = kept.z;
}
