// Read the records of packed weights, which specfx/ir/formats.py describes.
#pragma once

#include "call.h"

namespace specfx {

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

// Each kind of scaling gives the factors for one run of inputs in a record. A feature's fields take
// `Bytes`, and `PerGroup` more for each group. With no `Groups`, the record's size tells how many.
template <int Groups, int Run, int Bytes, int PerGroup, bool HasLeast>
struct Scaling {
  static constexpr int kGroups = Groups, kRun = Run, kBytes = Bytes, kPerGroup = PerGroup;
  static constexpr bool kHasLeast = HasLeast;
};

struct Scale : Scaling<1, 32, 2, 0, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<F16>(record, 0, 0, v), Vec{}};
  }
};

struct Affine : Scaling<1, 32, 4, 0, true> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<F16>(record, 0, 0, v), field<F16>(record, 2, 0, v)};
  }
};

struct Power : Scaling<1, 32, 1, 0, false> {
  // 2^(byte - 128). The two smallest are subnormal.
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    const Bits power = (Bits) __builtin_convertvector(field<int8_t>(record, 0, 0, v), Ints) & 255;
    return {(Vec)(power < 2 ? (power + 1) << 21 : (power - 1) << 23), Vec{}};
  }
};

struct Nested : Scaling<8, 16, 2, 2, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int run, int v) {
    return {field<F16>(record, 0, 0, v) * field<int8_t>(record, 2, run, v), Vec{}};
  }
};

struct NestedAffine : Scaling<8, 32, 4, 2, true> {
  // Its bytes have six bits, so they read alike as signed ones.
  static SPECFX_INLINE Factors at(const uint8_t* record, int run, int v) {
    return {field<F16>(record, 0, 0, v) * field<int8_t>(record, 4, run, v),
            -field<F16>(record, 2, 0, v) * field<int8_t>(record, 12, run, v)};
  }
};

struct Wide : Scaling<0, 32, 4, 0, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<float>(record, 0, 0, v), Vec{}};
  }
};

struct Zeroed : Scaling<0, 32, 5, 0, true> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    const Vec scale = field<float>(record, 0, 0, v);
    return {scale, -(scale * field<int8_t>(record, 4, 0, v))};
  }
};

struct NestedFloat : Scaling<0, 16, 4, 2, false> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int run, int v) {
    return {field<float>(record, 0, 0, v) * 128 * field<E4M3>(record, 4, run, v), Vec{}};
  }
};

// Only records that are made of other libraries' weights have this one.
struct WideAffine : Scaling<0, 32, 8, 0, true> {
  static SPECFX_INLINE Factors at(const uint8_t* record, int, int v) {
    return {field<float>(record, 0, 0, v), field<float>(record, 4, 0, v)};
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
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(read<uint8x16_t>(kTable), (uint8x16_t)codes);
#else
  uint8_t bytes[sizeof codes];
  std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = kTable[byte];
  return read<Bits>(bytes);
#endif
}

enum Codes { kInteger, kE2m1, kE4m3 };

template <int CodeBits, class ScalingKind, int Zero, Codes Kind = kInteger>
struct Format : ScalingKind {
  static constexpr int kBits = CodeBits, kZero = Kind == kE2m1 ? 16 : Zero;
  static constexpr int kGroupBytes = 4 * kBits * kFeatures;
  static constexpr bool kIsFloat = Kind == kE4m3;

  static constexpr int64_t header_bytes(int64_t groups) {
    return (ScalingKind::kBytes + ScalingKind::kPerGroup * groups) * kFeatures;
  }
  static constexpr int64_t record_bytes(int64_t groups) {
    return header_bytes(groups) + groups * kGroupBytes;
  }
  static constexpr int64_t groups_in(int64_t bytes) {
    if (ScalingKind::kGroups) return ScalingKind::kGroups;
    return (bytes - record_bytes(0)) / (record_bytes(1) - record_bytes(0));
  }

  // Of four inputs of each feature in vector v. The plane has `Width` bits, from bit `From`.
  template <int Width, int From = 0>
  static SPECFX_INLINE Bits plane(const uint8_t* words, int step, int v) {
    const Bits word = read<Bits>(words + 4 * (step % Width * kFeatures + v * kLanes));
    const int shift = step / Width * Width - From;
    return (shift < 0 ? word << -shift : word >> shift) &
           0x01010101u * (((1 << Width) - 1) << From);
  }

  static SPECFX_INLINE Bits codes(const uint8_t* group, int step, int v) {
    if constexpr (kBits == 8) {
      return plane<8>(group, step, v);
    } else if constexpr (kBits > 4) {
      return plane<4>(group, step, v) | plane<kBits - 4, 4>(group + 16 * kFeatures, step, v);
    } else {
      return Kind == kE2m1 ? e2m1(plane<4>(group, step, v)) : plane<4>(group, step, v);
    }
  }

  // Of one input of each feature in vector v.
  static SPECFX_INLINE Vec values(const uint8_t* group, int input, int v) {
    if constexpr (kIsFloat) return field<E4M3>(group, 0, input, v) * 256;
    const Bits code = codes(group, input / 4, v) >> input % 4 * 8 & 255;
    return __builtin_convertvector((Ints)code - kZero, Vec);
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
void widen_feature(float* to, const uint8_t* record, int64_t records, int64_t bytes, int feature) {
  const int v = feature / kLanes, lane = feature % kLanes, groups = F::groups_in(bytes);
  for (; records--; record += bytes) {
    for (int k = 0; k < groups * kGroup; ++k) {
      const Factors factors = F::at(record, k / F::kRun, v);
      const uint8_t* group = record + F::header_bytes(groups) + k / kGroup * F::kGroupBytes;
      const Vec scaled = F::values(group, k % kGroup, v) * factors.scale;
      *to++ = (F::kHasLeast ? scaled + factors.least : scaled)[lane];
    }
  }
}

}  // namespace specfx
