// Other libraries' quantised weights. A panel at a time becomes records, which stay in the cache.
// So the kernels read the user's own tensors, and there is no copy that could go stale.
#pragma once

#include "formats.h"
#include "turns.h"

namespace specfx {

// Up to kFeatures floats of any dtype, from the element `first` of an operand on.
inline void gather_floats(uint8_t* to, const Task& task, int operand, int64_t first, int64_t stride,
                          int64_t count) {
  task.with_tensor(operand, [&](auto from) {
    for (int64_t f = 0; f < kFeatures; f += kLanes)
      store(reinterpret_cast<float*>(to) + f,
            load(from.data + first + f * stride, count - f, stride));
  });
}

// As `widen_rows` takes it. Operands: int8 codes, and at `factors` the scales and then the zeros.
struct ByRows {
  using F = Format<8, Zeroed, 128>;
  static int64_t records(const Task& task, int factors) {
    return task.tensor<char>(factors).size(-1);
  }

  // Returns where the codes lie that are needed next.
  static const uint8_t* stage(uint8_t* to, const Task& task, int weight, int factors,
                              int64_t first) {
    const auto codes = task.tensor<uint8_t>(weight), scales = task.tensor<uint8_t>(factors);
    const auto zeros = task.tensor<uint8_t>(factors + 1);
    const int64_t count = std::min<int64_t>(kFeatures, codes.size(-2) - first);
    const int64_t block = codes.size(-1) / scales.size(-1);
    const uint8_t* rows[kFeatures];
    for (int64_t f = 0; f < kFeatures; ++f)
      rows[f] = codes.data + (first + std::min(f, count - 1)) * codes.stride(-2);
    for (int64_t record = 0; record < scales.size(-1); ++record) {
      gather_floats(to, task, factors, first * scales.stride(-2) + record * scales.stride(-1),
                    scales.stride(-2), count);
      for (int64_t f = 0; f < kFeatures; ++f) {
        const int64_t at = (first + f) * zeros.stride(-2) + record * zeros.stride(-1);
        to[4 * kFeatures + f] = zeros.data && f < count ? zeros.data[at] : 0;
      }
      to += F::header_bytes(0);
      for (int64_t k = record * block; k < (record + 1) * block; k += 16, to += 16 * kFeatures) {
        SPECFX_UNROLL
        for (int f = 0; f < kFeatures; f += 4) {
          Words4 words[4];
          SPECFX_UNROLL
          for (int i = 0; i < 4; ++i) words[i] = read<Words4>(rows[f + i] + k) ^ 0x80808080;
          store_in_turns(to + 4 * f, 4 * kFeatures, words);
        }
      }
    }
    return rows[0] + kFeatures * codes.stride(-2);
  }
};

// As `widen_int4pack` takes it, with the codes viewed as [blocks of features, inputs, bytes].
struct Int4Pack {
  using F = Format<4, WideAffine, 8>;
  static int64_t records(const Task& task, int factors) {
    return task.tensor<char>(factors).size(-3);
  }

  static const uint8_t* stage(uint8_t* to, const Task& task, int weight, int factors,
                              int64_t first) {
    const auto codes = task.tensor<uint8_t>(weight), pairs = task.tensor<uint8_t>(factors);
    const int64_t half = codes.size(-1), depth = codes.size(-2), block = depth / pairs.size(-3);
    const uint8_t* from = codes.data + first / (2 * half) * codes.stride(-3) + first % half;
    const int shift = first / half % 2 * 4;
    const auto nibbles = [&](int k) { return read<Words4>(from + k * half) >> shift & 0x0f0f0f0f; };
    for (int64_t record = 0; record < pairs.size(-3); ++record) {
      const int64_t at = record * pairs.stride(-3) + first * pairs.stride(-2);
      for (int i = 0; i < 2; ++i, to += 4 * kFeatures)
        gather_floats(to, task, factors, at + i * pairs.stride(-1), pairs.stride(-2), kFeatures);
      for (int64_t done = 0; done < block; done += kGroup, from += kGroup * half) {
        SPECFX_UNROLL
        for (int k = 0; k < kGroup / 2; k += 4, to += 4 * kFeatures) {
          Bytes16 inputs[4];
          SPECFX_UNROLL
          for (int i = 0; i < 4; ++i)
            inputs[i] = (Bytes16)(nibbles(k + i) | nibbles(k + i + kGroup / 2) << 4);
          store_in_turns(to, sizeof(Bytes16), inputs);
        }
      }
    }
    return codes.data + (first + 2 * half) * depth / 2;
  }
};

}  // namespace specfx
