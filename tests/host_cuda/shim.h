// Enough of CUDA to run the kernels on the host. A warp's 32 threads are fibres that take turns at every shuffle
// and __syncwarp, so a kernel that counts on lanes running in step without saying so gives a wrong answer here.
#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <type_traits>
#include <utility>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __expf expf
using std::max;
using std::min;

static struct { unsigned x, y; } blockIdx, threadIdx;
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fdividef(float a, float b) { return a / b; }
static float __fadd_rd(float a, float b) {
    const float nearest = a + b;
    return nearest > (long double)a + b ? nextafterf(nearest, -INFINITY) : nearest;
}
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static void atomicAdd(float* address, float value) { *address += value; }

namespace shim {
constexpr int LANES = 32;
enum State { UNBORN, WAITING, IDLE };
static State states[LANES];
static jmp_buf scheduler, fibres[LANES];
static char stacks[LANES][1 << 16];
static float offered[2][LANES];
static int turn;
static std::function<void()> body;

static void pause_as(State state) {
    const int lane = threadIdx.x % LANES;
    states[lane] = state;
    if (!_setjmp(fibres[lane])) _longjmp(scheduler, 1);
}

static void fibre() {
    for (;;) body(), pause_as(IDLE);
}

static void resume(int lane) {
    if (_setjmp(scheduler)) return;
    if (states[lane] != UNBORN) _longjmp(fibres[lane], 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[lane], context.uc_stack.ss_size = sizeof stacks[lane];
    makecontext(&context, fibre, 0);
    setcontext(&context);
}

static void run_warp(unsigned first) {
    for (int waiting = LANES; waiting; turn ^= 1) {
        waiting = 0;
        for (int lane = 0; lane < LANES; lane++) threadIdx.x = first + lane, resume(lane), waiting += states[lane] == WAITING;
        if (waiting % LANES) fputs("only part of a warp reached a shuffle or a barrier\n", stderr), abort();
    }
}

template <class... A, size_t... I>
void launch(void (*kernel)(A...), std::index_sequence<I...>, unsigned blocks, unsigned views, unsigned threads, void** arguments) {
    body = [=] { kernel(*static_cast<A*>(arguments[I])...); };
    for (blockIdx.y = 0; blockIdx.y < views; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
            for (unsigned first = 0; first < threads; first += LANES) run_warp(first);
}

template <class... A>
auto places(void (*)(A...)) { return std::index_sequence_for<A...>(); }

// A letter for each parameter: p for an array of floats, i for an int, f for a float.
template <class... A>
const char* signature(void (*)(A...)) {
    static const char letters[] = {(std::is_convertible_v<A, const float*> ? 'p' : std::is_same_v<A, int> ? 'i' : std::is_same_v<A, float> ? 'f' : '?')..., 0};
    return letters;
}
}  // namespace shim

static void __syncwarp() { shim::pause_as(shim::WAITING); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
    const int lane = threadIdx.x % shim::LANES, turn = shim::turn;
    shim::offered[turn][lane] = value;
    __syncwarp();
    return shim::offered[turn][lane ^ distance];
}

#define EXPORT(kernel)                                                                                     \
    extern "C" const char* signature_##kernel() { return shim::signature(kernel); }                        \
    extern "C" void launch_##kernel(unsigned blocks, unsigned views, unsigned threads, void** arguments) { \
        shim::launch(kernel, shim::places(kernel), blocks, views, threads, arguments);                     \
    }
