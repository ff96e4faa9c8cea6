// The random numbers that specfx/ir/noise.py defines.
#pragma once

#include <array>

#include "simd.h"

namespace specfx {

// One 32-bit word in each 64-bit lane, so that a product has room.
typedef uint64_t Words __attribute__((vector_size(sizeof(Vec))));
constexpr int kWords = kLanes / 2;

// Of the low 32 bits alone.
SPECFX_INLINE uint64_t wide_product(uint64_t word, uint64_t by) { return uint32_t(word) * by; }
SPECFX_INLINE Words wide_product(Words words, uint64_t by) {
#if defined(__AVX512F__)
  return (Words)_mm512_mul_epu32((__m512i)words, _mm512_set1_epi64(by));
#elif defined(__AVX2__)
  return (Words)_mm256_mul_epu32((__m256i)words, _mm256_set1_epi64x(by));
#else
  return (words & 0xffffffff) * by;
#endif
}

struct Noise {
  uint64_t seed, position, stream;

  // Philox4x32-10, for one counter or a vector of them. Only the results' low 32 bits count.
  template <class W>
  SPECFX_INLINE std::array<W, 4> words(W quad, int plane) const {
    W a = quad, b = W{} + position, c = W{} + (position >> 32), d = W{} + (2 * stream + plane);
    uint64_t first_key = seed, second_key = seed >> 32;
    SPECFX_UNROLL
    for (int round = 0; round < 10; ++round) {
      const W left = wide_product(a, 0xD2511F53), right = wide_product(c, 0xCD9E8D57);
      a = (right >> 32) ^ b ^ first_key, b = right;
      c = (left >> 32) ^ d ^ second_key, d = left;
      first_key += 0x9E3779B9, second_key += 0xBB67AE85;
    }
    return {a, b, c, d};
  }

  double uniform(int64_t id) const {
    const auto word = [&](int plane) { return uint32_t(words<uint64_t>(id / 4, plane)[id % 4]); };
    return (double(uint64_t(word(0)) << 20 | word(1) >> 12) + 0.5) * 0x1p-52;
  }

  // Calls body(id) for each of `Count` ids from `first` whose number's first 32 bits are at most
  // `limit`, which the body may lower.
  template <int Count, class Body>
  SPECFX_INLINE void for_each_below(int64_t first, const uint32_t& limit, Body body) const {
    constexpr int kVectors = Count / 4 / kWords;
    std::array<Words, 4> drawn[kVectors];
    Words quads;
    for (int lane = 0; lane < kWords; ++lane) quads[lane] = first / 4 + lane;
    Bits least = ~Bits{};
    for (int v = 0; v < kVectors; ++v, quads += kWords) {
      drawn[v] = words(quads, 0);
      for (Words word : drawn[v]) least = (Bits)word < least ? (Bits)word : least;
    }
    for (int lane = 0; lane < kWords; ++lane) {
      if (uint32_t(((Words)least)[lane]) > limit) continue;
      for (int v = 0; v < kVectors; ++v) {
        for (int i = 0; i < 4; ++i)
          if (uint32_t(drawn[v][i][lane]) <= limit) body(first + 4 * (v * kWords + lane) + i);
      }
    }
  }
};

}  // namespace specfx
