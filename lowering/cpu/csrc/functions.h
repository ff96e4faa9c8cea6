// Elementary functions and activations on vectors, accurate to a few units of fp32 rounding.
#pragma once

#include <cmath>
#include <initializer_list>

#include "simd.h"

namespace specfx {

SPECFX_INLINE Vec polynomial(Vec x, std::initializer_list<float> highest_first) {
  Vec total{};
  SPECFX_UNROLL
  for (float coefficient : highest_first) total = fma(total, x, splat(coefficient));
  return total;
}

// e^x = 2^n * e^r with |r| <= ln(2)/2. Gives 0 below -87 and infinity above 88.
SPECFX_INLINE Vec exp(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const Vec series =
      polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  const Vec result = series * (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : x > 88.f ? splat(INFINITY) : result;
}

SPECFX_INLINE Vec tanh(Vec x) {
  // The closed form cancels near zero, where soft-capping spends most of its time.
  const Vec square = x * x;
  const Vec series = x * polynomial(square, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return square < 0.09f ? series : 1.f - 2.f / (exp(x + x) + 1.f);
}

// The cosine or the sine. Angles of far positions are large, so half turns come off in fp64.
template <bool IsCosine>
SPECFX_INLINE Vec wave(Vec x) {
  typedef double Wide __attribute__((vector_size(8 * kLanes)));
  typedef uint64_t WideBits __attribute__((vector_size(8 * kLanes)));
  constexpr double kRound = 0x1.8p52, kPhase = IsCosine ? 0.5 : 0;
  const Wide angle = __builtin_convertvector(x, Wide);
  const Wide shifted = angle * M_1_PI + kPhase + kRound, turns = shifted - kRound - kPhase;
  const Wide r = angle - turns * 0x1.921fb54p1 - turns * 0x1.10b4611a62633p-29;
  Wide series = Wide{} + 1;
  SPECFX_UNROLL
  for (int n = 14; n; n -= 2) series = 1. - series * (r * r) * (1. / (n * (n + 1)));
  Vec result =
      __builtin_convertvector((Wide)((WideBits)(r * series) ^ (WideBits)shifted << 63), Vec);
  // Beyond this, the first product with pi would be rounded.
  constexpr float kExact = 0x1p24f;
  if (!(sum(max(x, -x)) < kExact)) {
    for (int i = 0; i < kLanes; ++i)
      if (!(std::abs(x[i]) < kExact)) result[i] = IsCosine ? std::cos(x[i]) : std::sin(x[i]);
  }
  return result;
}

// log(1 + e^x) = max(x, 0) + log(1 + y) for y = e^-|x|, and that is 2 atanh(y / (2 + y)).
SPECFX_INLINE Vec softplus(Vec x) {
  const Vec y = exp(-max(x, -x)), z = y / (2.f + y);
  const Vec series =
      polynomial(z * z, {2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  return fma(z, series, max(x, Vec{}));
}

// It keeps a NaN.
SPECFX_INLINE Vec clamp(Vec x, float least, float most) {
  x = x < least ? splat(least) : x;
  return x > most ? splat(most) : x;
}

// The normal distribution function, by Abramowitz and Stegun 7.1.26 (error below 1e-7).
SPECFX_INLINE Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  const Vec tail =
      0.5f * exp(-z * z) *
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.f});
  return x < 0.f ? tail : 1.f - tail;
}

enum class Activation { SPECFX_ACTIVATIONS };

SPECFX_INLINE Vec activate(Activation kind, Vec x) {
  switch (kind) {
    case Activation::kSilu:
      return x / (1.f + exp(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:
      return x / (1.f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::kRelu2:
      return x < 0.f ? Vec{} : x * x;
    default:
      return x < 0.f ? Vec{} : x;
  }
}

}  // namespace specfx
