// The functions that generated kernels call. A kernel's source gets only the paragraphs that it needs.

struct float16 { unsigned short bits; };

__device__ inline float from_float16(float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ inline float16 to_float16(float x) {
    float16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
}
__device__ inline float16 to_float16(double x) {
    float16 narrow;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(narrow.bits) : "d"(x));
    return narrow;
}

// Aligned, so that one instruction moves it.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T lanes[N]; };

template <typename T, int N> __device__ inline void load(T (&lanes)[N], const T* from, bool wanted = true) {
    Pack<T, N> pack = {};
    if (wanted) pack = *reinterpret_cast<const Pack<T, N>*>(from);
    #pragma unroll
    for (int lane = 0; lane < N; ++lane) lanes[lane] = pack.lanes[lane];
}

template <typename T, int N> __device__ inline void store(const T (&lanes)[N], T* to, bool wanted = true) {
    Pack<T, N> pack;
    #pragma unroll
    for (int lane = 0; lane < N; ++lane) pack.lanes[lane] = lanes[lane];
    if (wanted) *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <typename T, int N, typename I> __device__ inline void load_first(T (&lanes)[N], const T* from, I count) {
    load(lanes, from, count >= N);
    if (count >= N) return;
    #pragma unroll
    for (int lane = 0; lane < N - 1; ++lane) if (lane < count) lanes[lane] = from[lane];
}

template <typename T, int N, typename I> __device__ inline void store_first(const T (&lanes)[N], T* to, I count) {
    if (count >= N) return store(lanes, to);
    #pragma unroll
    for (int lane = 0; lane < N - 1; ++lane) if (lane < count) to[lane] = lanes[lane];
}

template <typename T, int N, typename F> __device__ inline T fold_lanes(const T (&lanes)[N], F combine) {
    T partial[N];
    #pragma unroll
    for (int lane = 0; lane < N; ++lane) partial[lane] = lanes[lane];
    #pragma unroll
    for (int delta = 1; delta < N; delta *= 2) {
        #pragma unroll
        for (int lane = 0; lane + delta < N; lane += 2 * delta) partial[lane] = combine(partial[lane], partial[lane + delta]);
    }
    return partial[0];
}

// A butterfly all-reduce over each run of COUNT neighbours in a warp.
template <int COUNT, typename T, typename F> __device__ inline T fold_warp(T value, F combine) {
    #pragma unroll
    for (int delta = COUNT / 2; delta > 0; delta /= 2) value = combine(value, (T)__shfl_xor_sync(0xffffffffu, +value, delta));
    return value;
}

// An all-reduce over a run of several warps, in a block of THREADS.
template <int COUNT, int THREADS, typename T, typename F> __device__ inline T fold_warps(T value, int thread, F combine) {
    constexpr int WARPS = COUNT / 32;
    __shared__ T totals[THREADS / 32];
    value = fold_warp<32>(value, combine);
    if (thread % 32 == 0) totals[thread / 32] = value;
    __syncthreads();
    value = totals[thread / COUNT * WARPS + thread % WARPS];
    __syncthreads();
    return fold_warp<WARPS>(value, combine);
}

// An all-reduce over any COUNT threads that lie STRIDE apart.
template <int COUNT, int STRIDE, int THREADS, typename T, typename F>
__device__ inline T fold_block(T value, int thread, F combine) {
    __shared__ T partial[THREADS];
    const int place = thread / STRIDE % COUNT;
    partial[thread] = value;
    __syncthreads();
    #pragma unroll
    for (int delta = 1; delta < COUNT; delta *= 2) {
        if (place % (2 * delta) == 0 && place + delta < COUNT)
            partial[thread] = combine(partial[thread], partial[thread + delta * STRIDE]);
        __syncthreads();
    }
    value = partial[thread - place * STRIDE];
    __syncthreads();
    return value;
}

__device__ inline index_t least(index_t a, index_t b) { return a < b ? a : b; }

__device__ inline index_t most(index_t a, index_t b) { return a > b ? a : b; }

__device__ inline index_t divide_down(index_t a, index_t b) { return a / b - (a % b < 0); }

// NaN on either side gives NaN.
template <typename T> __device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <typename T> __device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }

// Signed overflow is undefined in C++, and wraps in NumPy.
template <typename T> __device__ inline T wrapping_add(T a, T b) { return (T)((unsigned long long)a + b); }

template <typename T> __device__ inline T wrapping_subtract(T a, T b) { return (T)((unsigned long long)a - b); }

template <typename T> __device__ inline T wrapping_multiply(T a, T b) { return (T)((unsigned long long)a * b); }

template <typename T> __device__ inline T wrapping_negative(T a) { return (T)(0 - (unsigned long long)a); }

template <typename T> __device__ inline T integer_absolute(T a) { return a > 0 ? a : wrapping_negative(a); }

template <typename T> __device__ inline T left_shift(T a, T b) {
    return (unsigned long long)b < 8 * sizeof(T) ? (T)((unsigned long long)a << b) : 0;
}

template <typename T> __device__ inline T right_shift(T a, T b) {
    return (unsigned long long)b < 8 * sizeof(T) ? a >> b : a >> (8 * sizeof(T) - 1) >> 1;
}

template <typename T> __device__ inline bool is_minus_one(T a) { return a == (T)-1 && !(a > 0); }

template <typename T> __device__ inline T integer_fmod(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }

template <typename T> __device__ inline T integer_remainder(T a, T b) {
    const T rest = integer_fmod(a, b);
    return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

template <typename T> __device__ inline T integer_floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return wrapping_negative(a);
    return a / b - (a % b != 0 && (a > 0) != (b > 0));
}

template <typename T> __device__ inline T integer_power(T base, T exponent) {
    T result = 1;
    for (; exponent > 0; exponent >>= 1, base = wrapping_multiply(base, base))
        if (exponent & 1) result = wrapping_multiply(result, base);
    return result;
}

template <typename T> __device__ inline T float_remainder(T a, T b) {
    const T rest = fmod(a, b);
    return copysign(rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest, b);
}

// The same steps as Python's, whose roundings show in large quotients.
template <typename T> __device__ inline T float_floor_divide(T a, T b) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    const T whole = floor(quotient);
    return copysign(whole + (quotient - whole > (T)0.5), a / b);
}

template <typename T> __device__ inline T logaddexp(T a, T b) {
    return a == b ? a + (T)0.6931471805599453 : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <typename T> __device__ inline T expit(T x) {
    const T small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}
