// Repack the blocks of GGUF's tensor types as records. A model waits for this before anything else,
// so it is a library of its own, which builds in a moment.
#include <sys/mman.h>

#include "formats.h"
#include "turns.h"

namespace specfx {
namespace {

SPECFX_INLINE Words4 bits(const uint8_t* from, int shift, int width) {
  return read<Words4>(from) >> shift & 0x01010101u * ((1 << width) - 1);
}

template <class T>
SPECFX_INLINE void put(uint8_t* record, int before, int index, int feature, T value) {
  std::memcpy(record + before * kFeatures + (index * kFeatures + feature) * sizeof value, &value,
              sizeof value);
}

// How a block holds a format's fields, and the codes of one half of a group, a byte for each.
// This one has 32 weights: its halves or its power, any fifth bits, and then the other bits.
template <class F, class = void>
struct Block {
  static SPECFX_INLINE void fields(uint8_t* record, int feature, const uint8_t* block) {
    if (F::kBytes == 1) put(record, 0, 0, feature, block[0]);
    for (int at = 0; at + 2 <= F::kBytes; at += 2)
      put(record, at, 0, feature, read<uint16_t>(block + at));
  }

  static SPECFX_INLINE Words4 codes(const uint8_t* block, int, int half) {
    block += F::kBytes;
    if (F::kBits == 8) return read<Words4>(block + 16 * half) ^ 0x80808080;
    if (F::kBits == 4) return bits(block, 4 * half, 4);
    const uint32_t high = read<uint16_t>(block + 2 * half);
    const Words4 nibbles = Words4{high, high >> 4, high >> 8, high >> 12} & 15;
    return bits(block + 4, 4 * half, 4) | (nibbles * 0x00204081 & 0x01010101) << 4;
  }
};

// Two halves, eight scales and eight minima of six bits, any fifth bits, and then the other bits.
template <class F>
struct Block<F, std::enable_if_t<std::is_base_of_v<NestedAffine, F>>> {
  static SPECFX_INLINE void fields(uint8_t* record, int feature, const uint8_t* block) {
    for (int kind = 0; kind < 2; ++kind) {
      put(record, 2 * kind, 0, feature, read<uint16_t>(block + 2 * kind));
      for (int i = 0; i < 4; ++i) {
        // The last four have their top bits in the bytes of the first.
        const uint8_t first = block[4 + 4 * kind + i], low = block[12 + i] >> 4 * kind & 15;
        put<uint8_t>(record, 4 + 8 * kind, i, feature, first & 63);
        put<uint8_t>(record, 4 + 8 * kind, i + 4, feature, low | first >> 6 << 4);
      }
    }
  }

  static SPECFX_INLINE Words4 codes(const uint8_t* block, int group, int half) {
    block += 16 + 16 * half;
    const Words4 low = bits(block + 32 * (F::kBits - 4 + group / 2), group % 2 * 4, 4);
    return F::kBits == 4 ? low : low | bits(block, group, 1) << 4;
  }
};

// The low four bits, the high two, 16 scales, and a half.
template <class F>
struct Block<F, std::enable_if_t<std::is_base_of_v<Nested, F>>> {
  static SPECFX_INLINE void fields(uint8_t* record, int feature, const uint8_t* block) {
    put(record, 0, 0, feature, read<uint16_t>(block + 208));
    for (int i = 0; i < 16; ++i) put(record, 2, i, feature, block[192 + i]);
  }

  static SPECFX_INLINE Words4 codes(const uint8_t* block, int group, int half) {
    block += 16 * half;
    const Words4 low = bits(block + group / 4 * 64 + group % 2 * 32, group / 2 % 2 * 4, 4);
    return low | bits(block + 128 + group / 4 * 32, group % 4 * 2, 2) << 4;
  }
};

// Of four features. Its codes are the `Width` bits from `Low` on.
template <int Low, int Width>
SPECFX_INLINE void put_plane(uint8_t* to, const Words4 (&steps)[kSteps]) {
  SPECFX_UNROLL
  for (int word = 0; word < Width; ++word) {
    Words4 joined{};
    SPECFX_UNROLL
    for (int step = word; step < kSteps; step += Width)
      joined |= (steps[step] >> Low & 0x01010101u * ((1 << Width) - 1)) << step / Width * Width;
    std::memcpy(to + 4 * kFeatures * word, &joined, sizeof joined);
  }
}

template <class F>
void repack_panel(uint8_t* record, const uint8_t* const* rows, int64_t count, int64_t records) {
  constexpr int kSaved = std::is_base_of_v<NestedAffine, F> ? 4 : 0;  // by fields of six bits
  constexpr int kBlockBytes = F::record_bytes(F::kGroups) / kFeatures - kSaved;
  static constexpr uint8_t kZeros[kBlockBytes] = {};
  for (int64_t r = 0; r < records; ++r, record += F::record_bytes(F::kGroups)) {
    for (int first = 0; first < kFeatures; first += 4) {
      const uint8_t* blocks[4];
      SPECFX_UNROLL
      for (int i = 0; i < 4; ++i) {
        blocks[i] = first + i < count ? rows[first + i] + r * kBlockBytes : kZeros;
        Block<F>::fields(record, first + i, blocks[i]);
      }
      for (int group = 0; group < F::kGroups; ++group) {
        Words4 steps[kSteps], own[4];
        SPECFX_UNROLL
        for (int half = 0; half < 2; ++half) {
          SPECFX_UNROLL
          for (int i = 0; i < 4; ++i) own[i] = Block<F>::codes(blocks[i], group, half);
          store_in_turns(reinterpret_cast<uint8_t*>(steps + 4 * half), sizeof(Words4), own);
        }
        uint8_t* to = record + F::header_bytes(F::kGroups) + group * F::kGroupBytes + 4 * first;
        put_plane<0, F::kBits == 8 ? 8 : 4>(to, steps);
        if constexpr (F::kBits % 4) put_plane<4, F::kBits - 4>(to + 16 * kFeatures, steps);
      }
    }
  }
}

// Most of the time would go to the faults of small pages.
void ask_for_huge_pages(uint8_t* data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t into_page = reinterpret_cast<uintptr_t>(data) % 4096;
  madvise(data - into_page, bytes + into_page, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace specfx

// `rows` has the first block of each feature of each matrix.
extern "C" __attribute__((visibility("default"))) void specfx_repack(
    uint8_t* to, const uint8_t* const* rows, int64_t matrices, int64_t features, int64_t records,
    int format, int threads) {
  using namespace specfx;
  Formats::with(format, [&](auto kind) {
    using F = decltype(kind);
    if constexpr (F::kGroups > 0) {
      const int64_t panels = ceil_div(features, kFeatures);
      const int64_t bytes = records * F::record_bytes(F::kGroups);
      ask_for_huge_pages(to, matrices * panels * bytes);
#pragma omp parallel for num_threads(threads)
      for (int64_t p = 0; p < matrices * panels; ++p) {
        const int64_t first = p % panels * kFeatures;
        repack_panel<F>(to + p * bytes, rows + p / panels * features + first, features - first,
                        records);
      }
    }
  });
}
