// The functions that generated loops call.
//
// The common float32 ones are written out without branches or library calls, so that the compiler vectorises them.
// A vector lane then gives the same bits as a scalar, so a result does not depend on how rows are dealt to threads.
// They stay within a few roundings of the exact value, and keep NaN.

#include <stdint.h>

#define INLINE inline __attribute__((always_inline))

namespace noeira {

enum Fault { kIndexOutOfRange = 1, kDivisionByZero = 2 };

#define FROM_LIBRARY(name)                                      \
  INLINE float name(float x) { return __builtin_##name##f(x); } \
  INLINE double name(double x) { return __builtin_##name(x); }
FROM_LIBRARY(sqrt) FROM_LIBRARY(sin) FROM_LIBRARY(cos) FROM_LIBRARY(tan) FROM_LIBRARY(asin) FROM_LIBRARY(acos)
FROM_LIBRARY(atan) FROM_LIBRARY(asinh) FROM_LIBRARY(cosh) FROM_LIBRARY(floor) FROM_LIBRARY(ceil) FROM_LIBRARY(trunc)
INLINE float round(float x) { return __builtin_rintf(x); }
INLINE double round(double x) { return __builtin_rint(x); }
INLINE float abs(float x) { return __builtin_fabsf(x); }
INLINE double abs(double x) { return __builtin_fabs(x); }
INLINE float pow(float x, float y) { return __builtin_powf(x, y); }
INLINE double pow(double x, double y) { return __builtin_pow(x, y); }
INLINE float atan2(float y, float x) { return __builtin_atan2f(y, x); }
INLINE double atan2(double y, double x) { return __builtin_atan2(y, x); }
INLINE double exp(double x) { return __builtin_exp(x); }
INLINE double expm1(double x) { return __builtin_expm1(x); }
INLINE double log(double x) { return __builtin_log(x); }
INLINE double log1p(double x) { return __builtin_log1p(x); }
INLINE double tanh(double x) { return __builtin_tanh(x); }
INLINE double erf(double x) { return __builtin_erf(x); }

template <class T> INLINE T abs(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T floor(T x) { return x; }
template <class T> INLINE T ceil(T x) { return x; }
template <class T> INLINE T round(T x) { return x; }
template <class T> INLINE T trunc(T x) { return x; }
template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T lerp(T a, T b, T w) { return abs(w) < T(0.5) ? a + w * (b - a) : b - (b - a) * (1 - w); }

INLINE int64_t checked(int64_t index, int64_t size, int* fault) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  *fault = kIndexOutOfRange;
  return 0;
}

// As in Python, a quotient is rounded down and a remainder has the divisor's sign.
template <class T> INLINE T remainder(T a, T b, int* fault) {
  T rest = 0;
  if constexpr (T(0.5) != 0) rest = __builtin_fmod(a, b);
  else if (b == 0) *fault = kDivisionByZero;
  else if (b + 1 != 0) rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> INLINE T floor_divide(T a, T b, int* fault) {
  const T rest = remainder(a, b, fault);
  if constexpr (T(0.5) != 0) return b == 0 ? a / b : round((a - rest) / b);
  else return b == 0 ? 0 : b + 1 == 0 ? -a : a / b - (rest != 0 && (a < 0) != (b < 0));
}

INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE float polynomial(float, float constant) { return constant; }
template <class... More> INLINE float polynomial(float x, float constant, More... more) {
  return multiply_add(polynomial(x, more...), x, constant);
}

template <class To, class From> INLINE To bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// A bfloat16 is the upper half of a float, rounded to the nearest even.
INLINE float from_bfloat16(int16_t x) { return bits<float>(uint32_t(x) << 16); }
INLINE int16_t to_bfloat16(float x) {
  const uint32_t word = bits<uint32_t>(x);
  return x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // a whole multiple of the first is exact

// e^x = 2^n (1 + rest), with n the whole number nearest to x / ln 2.
struct Exponential {
  int32_t n;
  float rest;

  INLINE explicit Exponential(float x) {
    constexpr float kRounder = 12582912.f;  // 1.5 x 2^23: adding it leaves a whole number in the low bits
    const float shifted = multiply_add(x, 1.44269504f, kRounder), whole = shifted - kRounder;
    const float r = multiply_add(whole, -kLn2Low, multiply_add(whole, -kLn2High, x));
    n = bits<int32_t>(shifted) - bits<int32_t>(kRounder);
    rest = multiply_add(r * r, polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f), r);
  }
};

INLINE float two_to(int32_t n) { return bits<float>(uint32_t(n + 127) << 23); }

INLINE float exp(float x) {
  const Exponential e(x < -104.f ? -104.f : x > 89.f ? 89.f : x);
  return (1 + e.rest) * two_to(e.n >> 1) * two_to(e.n - (e.n >> 1));  // in two steps, to reach 0 and infinity
}

// For x between -87 and 87.
INLINE float moderate_expm1(float x) {
  const Exponential e(x);
  return multiply_add(two_to(e.n), e.rest, two_to(e.n) - 1);
}

INLINE float expm1(float x) { return abs(x) < 20.f ? moderate_expm1(x) : exp(x) - 1; }

INLINE float tanh(float x) {
  const float grown = moderate_expm1(2 * (abs(x) > 10.f ? 10.f : abs(x)));
  return __builtin_copysignf(grown / (grown + 2), x);
}

// x = 2^n m, with m within a factor of sqrt 2 of 1, and ln m = 2 artanh((m - 1) / (m + 1)).
INLINE float log(float x) {
  const bool tiny = x < 1e-30f;
  const int32_t pattern = bits<int32_t>(tiny ? x * 16777216.f : x), n = (pattern - 0x3f3504f3) >> 23;
  const float m = bits<float>(uint32_t(pattern) - (uint32_t(n) << 23)), power = float(n) - (tiny ? 24.f : 0.f);
  const float s = (m - 1) / (m + 1), series = s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const float ordinary = multiply_add(power, kLn2High, multiply_add(power, kLn2Low, series));
  const float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? ordinary : special;
}

// The quotient makes up for the digits that 1 + x loses.
INLINE float log1p(float x) {
  const float sum = 1 + x, corrected = log(sum) * (x / (sum - 1));
  return (sum == 1) | (sum == __builtin_inff()) ? x : corrected;
}

// Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
INLINE float erf(float x) {
  const float square = x * x, t = 1 / multiply_add(0.3275911f, abs(x), 1);
  const float near = 1.12837917f * x * polynomial(square, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  const float tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const float far = __builtin_copysignf(1 - tail * exp(-square), x);
  return square < 0.25f ? near : far;
}

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

template <class T> INLINE T softplus(T x, T beta, T threshold) {
  const T curved = log1p(exp(x * beta)) / beta;
  return x * beta > threshold ? x : curved;
}

template <class T> INLINE T softplus_backward(T gradient, T x, T beta, T threshold) {
  const T curved = gradient * sigmoid(x * beta);
  return x * beta > threshold ? gradient : curved;
}

// x tanh(ln(1 + e)) = x n / (n + 2), where e = exp(x) and n = e (e + 2). From 20 on it is x.
template <class T> INLINE T mish(T x) {
  const T e = exp(x > 20 ? T(20) : x), n = e * (e + 2);
  return x * (n / (n + 2));
}

template <class T> INLINE T mish_backward(T gradient, T x) {
  const T capped = x > 20 ? T(20) : x, e = exp(capped), n = e * (e + 2), reciprocal = 1 / (n + 2);
  return gradient * reciprocal * (n + 4 * capped * (e * (e + 1) * reciprocal));
}

}  // namespace noeira
