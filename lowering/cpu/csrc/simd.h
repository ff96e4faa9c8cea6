// One vector of fp32 lanes, and its conversions to and from the storage types.
// Written with the compiler's vector extensions, which become NEON or SSE2 where no branch applies.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPECFX_INLINE inline __attribute__((always_inline))
#define SPECFX_UNROLL _Pragma("GCC unroll 32")

namespace specfx {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};
struct E4M3 {
  uint8_t bits;
};

template <class V>
SPECFX_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

SPECFX_INLINE Vec splat(float value) { return value - Vec{}; }

// Keeps the compiler from loading a value again for each use, which would make a tile load-bound.
SPECFX_INLINE Vec in_register(Vec value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Fused only here (the build turns contraction off), so that all tile shapes round alike.
SPECFX_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The same, with the total kept in its register. Left to choose among AVX2's sixteen, GCC moves
// a tile's totals around until one spills, and every step then waits for it.
SPECFX_INLINE Vec accumulate(Vec a, Vec b, Vec total) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
  return total;
#else
  return fma(a, b, total);
#endif
}

SPECFX_INLINE Bits zero_extend(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Bits);
#endif
}

SPECFX_INLINE Vec load(const float* from) { return read<Vec>(from); }
SPECFX_INLINE Vec load(const BF16* from) { return (Vec)(zero_extend(from) << 16); }
SPECFX_INLINE Vec load(const F16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = zero_extend(from), magnitude = (half & 0x7fff) << 13;
  const Bits rebiased = (Bits)((Vec)magnitude * 0x1p112f);
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : rebiased) | (half >> 15 << 31));
#endif
}

SPECFX_INLINE Vec load(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Vec);
#endif
}

// A 256th of each value, which is what its bits mean in a half.
SPECFX_INLINE Vec load(const E4M3* from) {
#if defined(__AVX512F__)
  const Halves extended = (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from));
#elif defined(__AVX2__)
  const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const Halves extended = __builtin_convertvector(read<Bytes>(from), Halves);
#endif
  const Halves halves = extended << 7 & 0xbf80;
  return load(reinterpret_cast<const F16*>(&halves));
}

// Each lane must fit a byte.
SPECFX_INLINE void store_bytes(int8_t* to, Ints value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                         _mm256_extracti128_si256((__m256i)value, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(value, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
#endif
}

SPECFX_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

SPECFX_INLINE void store(BF16* to, Vec value) {
  const Bits bits = (Bits)value;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Halves half =
      __builtin_convertvector(value == value ? nearest_even : Bits{} + 0x7fc0, Halves);
  std::memcpy(to, &half, sizeof half);
}

SPECFX_INLINE void store(F16* to, Vec value) {
#if defined(__AVX512F__)
  const __m256i half = _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i half = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const float16x4_t half = vcvt_f16_f32(value);
#else
  const Bits magnitude = (Bits)value & 0x7fffffff;
  // Adding 0.5 leaves a subnormal half's bits, rounded, at the bottom of the mantissa.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  Bits bits = (Vec)magnitude < 0x1p-14f ? subnormal : normal;
  bits = (Vec)magnitude < 0x1p16f ? bits : Bits{} + 0x7c00;
  bits = value == value ? bits : Bits{} + 0x7e00;
  const Halves half = __builtin_convertvector(bits | ((Bits)value >> 31 << 15), Halves);
#endif
  std::memcpy(to, &half, sizeof half);
}

// Up to `count` values, `stride` apart; the other lanes are zero.
template <class T>
SPECFX_INLINE Vec load(const T* from, int64_t count, int64_t stride = 1) {
  if (count >= kLanes && stride == 1) return load(from);
  T gathered[kLanes] = {};
  for (int64_t i = 0; i < count && i < kLanes; ++i) gathered[i] = from[i * stride];
  return load(gathered);
}

template <class T>
SPECFX_INLINE void store(T* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  T all[kLanes];
  store(all, value);
  for (int64_t i = 0; i < count; ++i) to[i] = all[i];
}

// Rounds where eager PyTorch would have written an intermediate tensor of type T.
template <class T>
SPECFX_INLINE Vec round_to(Vec value) {
  T stored[kLanes];
  store(stored, value);
  return load(stored);
}

// Each index names a lane of `a`, or from kLanes on one of `b`.
template <size_t... Index>
SPECFX_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Bits{Index...});
#endif
}

// Lane i takes lane (i ^ Flip) of `a`, or of `b` where i has the bit `Pick`.
template <int Pick, int Flip, size_t... I>
SPECFX_INLINE Vec mix(Vec a, Vec b, std::index_sequence<I...>) {
  return shuffle<((I ^ Flip) + (I & Pick ? kLanes : 0))...>(a, b);
}

// Lane i of the result is the sum of all lanes of vectors[i].
template <int Count = kLanes>
SPECFX_INLINE Vec sum_each(const Vec* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    constexpr auto lanes = std::make_index_sequence<kLanes>();
    const Vec a = sum_each<kHalf>(vectors), b = sum_each<kHalf>(vectors + kHalf);
    return mix<kHalf, 0>(a, b, lanes) + mix<kHalf, kHalf>(a, b, lanes);
  }
}

template <int Half = kLanes / 2, class Combine>
SPECFX_INLINE float reduce(Vec value, Combine combine) {
  if constexpr (Half == 0) {
    return value[0];
  } else {
    const Vec other = mix<0, Half>(value, value, std::make_index_sequence<kLanes>());
    return reduce<Half / 2>(combine(value, other), combine);
  }
}

SPECFX_INLINE float sum(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}

SPECFX_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

}  // namespace specfx
