// What generated kernels call. No function here branches, so a loop over any of them vectorises.
typedef float f32; typedef double f64;
typedef signed char i8; typedef unsigned char u8; typedef short i16; typedef int i32; typedef long long i64;
#define INLINE static inline __attribute__((always_inline))
#define INF __builtin_inff()
#define NAN __builtin_nanf("")
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA(a, b, c) __builtin_fmaf(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
// As in torch, a NaN on either side wins.
#define MAX(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define MIN(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))

INLINE i32 bits(f32 x) { union { f32 f; i32 i; } u = {.f = x}; return u.i; }
INLINE f32 from_bits(i32 x) { union { i32 i; f32 f; } u = {.i = x}; return u.f; }
INLINE f32 two_to(i32 n) { return from_bits((i32)((unsigned)(n + 127) << 23)); }
// Adding this rounds a float to a whole number, which is then in the low bits.
#define ROUNDER 0x1.8p23f
INLINE f32 halvings(f32 x) { return FMA(x, 1.44269504f, ROUNDER); }
INLINE i32 whole(f32 rounded) { return bits(rounded) - 0x4b400000; }
// exp(x) / 2^n - 1, for the nearest n. The polynomial is a minimax fit, within 1.4e-8 of it.
INLINE f32 exp_rest(f32 x, f32 rounded) {
    f32 n = rounded - ROUNDER, r = FMA(n, -0x1.7f7d1cp-20f, FMA(n, -0x1.62e4p-1f, x));
    f32 z = r * r, high = FMA(0.00138825101f, z, FMA(0.00836658047f, r, 0.0416672018f));
    return FMA(FMA(high, z, FMA(0.166665432f, r, 0.499999981f)), z, r);
}
INLINE f32 exp_f32(f32 x) {
    x = -105.0f > x ? -105.0f : x, x = 89.0f < x ? 89.0f : x;
    f32 rounded = halvings(x);
    i32 n = whole(rounded);  // in two factors, since 2^n itself may overflow or be subnormal
    return (1 + exp_rest(x, rounded)) * two_to(n >> 1) * two_to(n - (n >> 1));
}
INLINE f32 sigmoid_f32(f32 x) {
    x = -x, x = -80.0f > x ? -80.0f : x, x = 89.0f < x ? 89.0f : x;
    f32 rounded = halvings(x);
    return 1 / FMA(1 + exp_rest(x, rounded), two_to(whole(rounded)), 1.0f);
}
INLINE f32 expm1_f32(f32 x) {
    x = -20.0f > x ? -20.0f : x, x = 89.0f < x ? 89.0f : x;
    f32 rounded = halvings(x), half = two_to(whole(rounded) - 1), rest = exp_rest(x, rounded);
    return whole(rounded) ? 2 * FMA(rest, half, half - 0.5f) : rest;
}
INLINE f32 tanh_f32(f32 x) {
    f32 twice = 2 * __builtin_fabsf(x);
    twice = 20.0f < twice ? 20.0f : twice;
    f32 rounded = halvings(twice), scale = two_to(whole(rounded)), e = FMA(exp_rest(twice, rounded), scale, scale - 1);
    return __builtin_copysignf(e / (e + 2), x);
}
// x = 2^n m with m near 1, and log(m) = 2 atanh(s) as a series in s = (m - 1) / (m + 1).
INLINE f32 log_f32(f32 x) {
    i32 shifted = bits(x * (x < 0x1p-126f ? 0x1p24f : 1.0f)) - 0x3f3504f3;
    f32 n = (f32)(shifted >> 23) - (x < 0x1p-126f ? 24.0f : 0.0f);
    f32 f = from_bits((shifted & 0x7fffff) + 0x3f3504f3) - 1, s = f / (2 + f), z = s * s;
    f32 series = z * FMA(FMA(FMA(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    f32 y = FMA(n, 0x1.62e4p-1f, FMA(n, 0x1.7f7d1cp-20f, FMA(s, series - f, f)));
    y = x < INF ? y : x, y = x == 0 ? -INF : y;
    return x < 0 ? NAN : y;
}
INLINE f32 log1p_f32(f32 x) {
    f32 u = 1 + x, lost = (x - (u - 1)) / u;
    return log_f32(u) + (lost == lost ? lost : 0.0f);
}
// Abramowitz and Stegun's 7.1.26, which is within 1e-7.
INLINE f32 normal_cdf_f32(f32 x) {
    f32 t = 1 / FMA(0.231641888f, __builtin_fabsf(x), 1.0f);
    f32 series = FMA(FMA(FMA(FMA(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
    f32 tail = 0.5f * series * t * exp_f32(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
}
INLINE f32 from_bf16(i16 x) { return from_bits(x * 65536); }
INLINE i16 to_bf16(f32 x) { return (x != x ? 0x7fc00000 : bits(x) + 0x7fff + (bits(x) >> 16 & 1)) >> 16; }
INLINE f64 sigmoid_f64(f64 x) { return 1 / (1 + __builtin_exp(-x)); }
#define exp_f64 __builtin_exp
#define expm1_f64 __builtin_expm1
#define tanh_f64 __builtin_tanh
#define log_f64 __builtin_log
#define log1p_f64 __builtin_log1p

// These go to the C library, one number at a time. Python's % and //, which torch follows, round down.
#define DIVISIONS(T, f) \
    INLINE T remainder_##T(T a, T b) { T r = __builtin_fmod##f(a, b); return r != 0 && (r < 0) != (b < 0) ? r + b : r; } \
    INLINE T quotient_##T(T a, T b) { \
        T r = __builtin_fmod##f(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)), down = __builtin_floor##f(q); \
        return b == 0 ? a / b : q == 0 ? __builtin_copysign##f(0, a / b) : down + (q - down > (T)0.5); \
    }
DIVISIONS(f32, f)
DIVISIONS(f64, )
// A divisor of 0 is reported by the kernel. One of -1 would trap on the least integer.
INLINE i64 remainder_int(i64 a, i64 b) { i64 r = b == 0 || b == -1 ? 0 : a % b; return r && (r < 0) != (b < 0) ? r + b : r; }
INLINE i64 quotient_int(i64 a, i64 b) { return b == 0 || b == -1 ? -a : a / b - (a % b && (a < 0) != (b < 0)); }
