// Sums of products of bytes. Each 32-bit lane takes four codes of one feature, and four inputs.
#pragma once

#include "simd.h"

namespace specfx {

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

// One instruction adds a lane's four products to its total.
using Total = int32_t;
using Totals = Ints;

SPECFX_INLINE Totals add_products(Totals total, Bits codes, Ints inputs) {
#if defined(__AVX512VNNI__)
  return (Totals)_mm512_dpbusd_epi32((__m512i)total, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVXVNNI__)
  return (Totals)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)codes, (__m256i)inputs);
#else
  return (Totals)vdotq_s32((int32x4_t)total, (int8x16_t)codes, (int8x16_t)inputs);
#endif
}

SPECFX_INLINE Vec as_floats(Totals totals) { return __builtin_convertvector(totals, Vec); }

#else

// A lane has two totals of 16 bits, for its first two products and for its last two.
using Total = int16_t;
using Totals = Shorts;

SPECFX_INLINE Totals add_products(Totals total, Bits codes, Ints inputs) {
#if defined(__AVX512F__)
  total += (Totals)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__)
  total += (Totals)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
  typedef int16_t Signed __attribute__((vector_size(4 * kLanes)));
  const Totals even = (Totals)((Signed)((Totals)inputs << 8) >> 8);
  total += ((Totals)codes & 255) * even + ((Totals)codes >> 8) * (Totals)((Signed)inputs >> 8);
#endif
#if defined(__AVX2__)
  asm("" : "+v"(total));  // or GCC adds in another order, for which it lacks the registers
#endif
  return total;
}

SPECFX_INLINE Vec as_floats(Totals totals) {
#if defined(__AVX512F__)
  const Ints sums = (Ints)_mm512_madd_epi16((__m512i)totals, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  const Ints sums = (Ints)_mm256_madd_epi16((__m256i)totals, _mm256_set1_epi16(1));
#else
  const Ints sums = ((Ints)((Bits)totals << 16) >> 16) + ((Ints)totals >> 16);
#endif
  return __builtin_convertvector(sums, Vec);
}

#endif

// Every lane takes the same four inputs.
SPECFX_INLINE Totals add_products_with(Totals total, Bits codes, const int32_t& inputs) {
#if defined(__AVX512VNNI__)
  // GCC would spend another instruction on the broadcast.
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(total) : "v"(codes), "m"(inputs));
  return total;
#else
  return add_products(total, codes, Ints{} + inputs);
#endif
}

constexpr int kTotalsInLane = 4 / sizeof(Total);

// The same for two codes and two inputs of 16 bits, whose total has 32.
SPECFX_INLINE Ints add_products(Ints total, Shorts codes, Ints inputs) {
#if defined(__AVX512F__)
  total += (Ints)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__)
  total += (Ints)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs);
#else
  total += ((Ints)codes & 0xffff) * ((Ints)((Bits)inputs << 16) >> 16);
  total += ((Ints)codes >> 16) * (inputs >> 16);
#endif
#if defined(__AVX2__)
  asm("" : "+v"(total));
#endif
  return total;
}

// NEON's instruction takes codes as signed bytes, and the others take them as unsigned.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

}  // namespace specfx
