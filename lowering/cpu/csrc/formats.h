// Read the records of packed weights, which specfx/ir/formats.py describes.
#pragma once

#include "call.h"

namespace specfx {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// A record has kFeatures features, which are kVectors vectors. A group has kSteps words of inputs.
constexpr int kFeatures = 16, kVectors = kFeatures / kLanes, kGroup = 32, kSteps = kGroup / 4;

// Vector v of the field's entry `index`. The field starts `before` bytes of each feature in.
template <class T>
SPECFX_INLINE Vec field(const uint8_t* record, int before, int index, int v) {
  return load(reinterpret_cast<const T*>(record + before * kFeatures) + index * kFeatures +
              v * kLanes);
}

struct Factors {
  Vec scale, least;
};

// Each kind of scaling gives the factors for the inputs of one run in a record.
template <int Block, int Run, int Bytes, bool HasLeast>
struct Scaling {
  static constexpr int kBlock = Block, kRun = Run, kHeader = Bytes * kFeatures;
  static constexpr bool kHasLeast = HasLeast;
};

struct Scale : Scaling<32, 32, 2, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<F16>(record, 0, 0, v), Vec{}};
  }
};

struct Affine : Scaling<32, 32, 4, true> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<F16>(record, 0, 0, v), field<F16>(record, 2, 0, v)};
  }
};

struct Power : Scaling<32, 32, 1, false> {
  // 2^(byte - 128). The two smallest are subnormal.
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    const Bits power = (Bits) __builtin_convertvector(field<int8_t>(record, 0, 0, v), Ints) & 255;
    return {(Vec)(power < 2 ? (power + 1) << 21 : (power - 1) << 23), Vec{}};
  }
};

struct Nested : Scaling<256, 16, 18, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int run, int v) {
    return {field<F16>(record, 0, 0, v) * field<int8_t>(record, 2, run, v), Vec{}};
  }
};

struct NestedAffine : Scaling<256, 32, 20, true> {
  // Its bytes have six bits, so they read alike as signed ones.
  static SPECFX_INLINE Factors at(const uint8_t* record, int run, int v) {
    return {field<F16>(record, 0, 0, v) * field<int8_t>(record, 4, run, v),
            -(field<F16>(record, 2, 0, v) * field<int8_t>(record, 12, run, v))};
  }
};

// 16 more than twice the value of each byte, which is a float of four bits.
SPECFX_INLINE Bits e2m1(Bits codes) {
  alignas(16) static constexpr uint8_t kTable[] = {16, 17, 18, 19, 20, 22, 24, 28,
                                                   16, 15, 14, 13, 12, 10, 8,  4};
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(kTable)), (__m512i)codes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(kTable)),
                                   (__m256i)codes);
#else
  uint8_t bytes[sizeof codes];
  std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = kTable[byte];
  return read<Bits>(bytes);
#endif
}

template <int CodeBits, class ScalingKind, int Zero, bool IsE2m1>
struct Format : ScalingKind {
  static constexpr int kBits = CodeBits, kZero = IsE2m1 ? 16 : Zero;
  static constexpr int kGroups = ScalingKind::kBlock / kGroup, kGroupBytes = 4 * kBits * kFeatures;
  static constexpr int kRecordBytes = ScalingKind::kHeader + kGroups * kGroupBytes;

  static SPECFX_INLINE const uint8_t* group(const uint8_t* record, int index) {
    return record + ScalingKind::kHeader + index * kGroupBytes;
  }

  // The bits in the low plane or in the high one, of four inputs of each feature in vector v.
  template <bool High>
  static SPECFX_INLINE Bits plane(const uint8_t* group, int step, int v) {
    constexpr int kWidth = High ? kBits - 4 : 4;
    const int word = 4 * High + step % kWidth;
    const Bits words = read<Bits>(group + 4 * (word * kFeatures + v * kLanes));
    return words >> (step / kWidth * kWidth) & 0x01010101u * ((1 << kWidth) - 1);
  }

  static SPECFX_INLINE Bits codes(const uint8_t* group, int step, int v) {
    const Bits low = plane<false>(group, step, v);
    if constexpr (kBits > 4) return low | plane<true>(group, step, v) << 4;
    return IsE2m1 ? e2m1(low) : low;
  }
};

// Calls body(format) for a format's place in the table.
template <class... Formats>
struct FormatTable {
  template <class Body>
  static SPECFX_INLINE void with(int index, Body body) {
    int place = 0;
    ((place++ == index ? body(Formats{}) : void()), ...);
  }
};
using Formats = FormatTable<SPECFX_FORMATS>;

// Widens one feature of a panel. It takes whole vectors apart, which only a lookup can afford.
template <class F>
void widen_feature(float* to, const uint8_t* record, int64_t records, int feature) {
  const int v = feature / kLanes, lane = feature % kLanes;
  for (; records--; record += F::kRecordBytes) {
    for (int k = 0; k < F::kBlock; k += 4) {
      const Factors factors = F::at(record, k / F::kRun, v);
      uint32_t word = F::codes(F::group(record, k / kGroup), k % kGroup / 4, v)[lane];
      for (int i = 0; i < 4; ++i, word >>= 8) {
        const float scaled = (int(word & 255) - F::kZero) * factors.scale[lane];
        *to++ = F::kHasLeast ? scaled + factors.least[lane] : scaled;
      }
    }
  }
}

}  // namespace specfx
