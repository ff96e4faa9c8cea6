// Transpose four vectors of 16 bytes, which is how four features come to lie side by side.
#pragma once

#include "simd.h"

namespace specfx {

typedef uint8_t Bytes16 __attribute__((vector_size(16)));
typedef uint32_t Words4 __attribute__((vector_size(16)));

// One half of each vector's elements, in turns.
template <int Half, class V, size_t... I>
SPECFX_INLINE V zip(V a, V b, std::index_sequence<I...>) {
  constexpr int kCount = sizeof...(I);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + I / 2 + I % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, V{(Half * kCount / 2 + I / 2 + I % 2 * kCount)...});
#endif
}

// Stores the first elements of all four vectors, then their second ones, and so on.
template <class V>
SPECFX_INLINE void store_in_turns(uint8_t* to, int64_t stride, const V (&v)[4]) {
  constexpr auto all = std::make_index_sequence<sizeof(V) / sizeof(v[0][0])>();
  const V a = zip<0>(v[0], v[2], all), b = zip<0>(v[1], v[3], all);
  const V c = zip<1>(v[0], v[2], all), d = zip<1>(v[1], v[3], all);
  const V turns[] = {zip<0>(a, b, all), zip<1>(a, b, all), zip<0>(c, d, all), zip<1>(c, d, all)};
  SPECFX_UNROLL
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * stride, &turns[i], sizeof(V));
}

}  // namespace specfx
