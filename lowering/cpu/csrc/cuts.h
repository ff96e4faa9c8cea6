// Find the last token that top-k, top-p and min-p keep, by selection and without any tolerance.
#pragma once

#include <numeric>

#include "logits.h"
#include "noise.h"

namespace specfx {

// Tokens rank by logit, and equal ones by `place`: their id, or its negative.
template <class Value>
struct Token {
  Value logit;
  int32_t place;

  bool operator<(const Token& later) const {
    return logit > later.logit || (logit == later.logit && place < later.place);
  }
};

// The kept set is every token up to `last`. Each filter can only move that forward.
template <class T>
class Cut {
 public:
  using Value = typename Logits<T>::Value;
  using Entry = Token<Value>;

  Cut(Logits<T>& row, bool favours_high_ids) : row_(row), sign_(favours_high_ids ? -1 : 1) {}

  Entry entry(Value logit, int64_t id) const { return {logit, int32_t(sign_ * id)}; }
  bool keeps(Value logit, int64_t id) const { return !(last_ < entry(logit, id)); }

  // Calls body(block, its logits) for each block that may hold a kept token.
  template <class Body>
  SPECFX_INLINE void for_each_block(Body body) {
    for (int64_t b = 0; b < row_.blocks; ++b) {
      if (may_keep_from(b)) body(b, row_.block(b));
    }
  }

  bool may_keep_from(int64_t b) const {
    return keeps(row_.best_of(b), b * kBlock + (sign_ < 0 ? kBlock - 1 : 0));
  }

  void top_k(int64_t k, bool keeps_ties) {
    // At least k tokens reach the k-th best of the blocks' best logits.
    if (k <= row_.blocks) {
      std::vector<Entry>& bests = cleared();
      for (int64_t b = 0; b < row_.blocks; ++b) bests.push_back({row_.best_of(b), kAllTied});
      keep_first(bests, k);
    }
    std::vector<Entry>& found = cleared();
    for_each_block([&](int64_t b, const Value* logits) {
      for (int i = 0, count = row_.count_in(b); i < count; ++i) {
        if (logits[i] >= last_.logit && keeps(logits[i], b * kBlock + i))
          found.push_back(entry(logits[i], b * kBlock + i));
      }
      if (int64_t(found.size()) >= 2 * k) keep_first(found, k);
    });
    keep_first(found, k);
    if (keeps_ties) last_.place = kAllTied;
  }

  // A token stays if those before it weigh less than the share `p` of all that are kept so far.
  // A histogram of the weights shows in which bin that ends, and only that bin is looked into.
  void top_p(double p) {
    double weights[kBins] = {};
    for_each_block([&](int64_t b, const Value* logits) { weigh(b, logits, weights); });
    const double target = p * std::accumulate(weights, weights + kBins, 0.);
    int bin = 0;
    double before = 0, sum = 0;
    for (int next = 0; next < kBins && sum < target; sum += weights[next++]) {
      if (weights[next] > 0) bin = next, before = sum;
    }

    std::vector<Entry>& found = cleared();
    for (int64_t b = 0; b < row_.blocks; ++b) {
      if (may_keep_from(b) && bin_of(row_.gap(double(row_.best_of(b)))) <= bin)
        collect(b, row_.block(b), bin, found);
    }
    last_ = last_within(found, target - before);
  }

  void at_least(double least) {
    Value logit = least;
    if (logit < least) logit = std::nextafter(logit, Logits<T>::kInfinity);
    last_ = std::min(last_, Entry{logit, kAllTied});
  }

 private:
  static constexpr int32_t kAllTied = INT32_MAX;
  // Bins follow the gap's own bits: 128 for each power of two from 2^-16 to 2^6.
  static constexpr int kBinShift = 52 - 7, kBins = 22 * 128 + 1;
  static constexpr double kLeastGap = 0x1p-16, kMostGap = 0x1p6;
  typedef int64_t Bins __attribute__((vector_size(sizeof(Doubles))));

  static SPECFX_INLINE Bins bins_of(Doubles gaps) {
    gaps = gaps > kLeastGap ? gaps : Doubles{} + kLeastGap;
    gaps = gaps < kMostGap ? gaps : Doubles{} + kMostGap;
    return (Bins)((Words)((Bins)gaps - (Bins)(Doubles{} + kLeastGap)) >> kBinShift);
  }
  static int bin_of(double gap) { return bins_of(Doubles{} + gap)[0]; }

  static std::vector<Entry>& cleared() {
    static thread_local std::vector<Entry> entries;
    entries.clear();
    return entries;
  }

  void keep_first(std::vector<Entry>& entries, int64_t k) {
    std::nth_element(entries.begin(), entries.begin() + k - 1, entries.end());
    entries.resize(k);
    last_ = entries.back();
  }

  SPECFX_INLINE void weigh(int64_t b, const Value* logits, double* weights) const {
    Doubles weight[kBlock / kDoubles];
    Bins bin[kBlock / kDoubles];
    for (int v = 0; v < kBlock / kDoubles; ++v) {
      const Doubles gaps = row_.gaps_at(logits + v * kDoubles);
      weight[v] = exp(-gaps), bin[v] = bins_of(gaps);
    }
    const bool keeps_all = last_.logit == -Logits<T>::kInfinity;  // which weigh nothing
    for (int v = 0; v < kBlock / kDoubles; ++v) {
      SPECFX_UNROLL
      for (int lane = 0; lane < kDoubles; ++lane) {
        const int i = v * kDoubles + lane;
        if (keeps_all || keeps(logits[i], b * kBlock + i)) weights[bin[v][lane]] += weight[v][lane];
      }
    }
  }

  SPECFX_INLINE void collect(int64_t b, const Value* logits, int bin,
                             std::vector<Entry>& found) const {
    for (int first = 0; first < kBlock; first += kDoubles) {
      const Bins bins = bins_of(row_.gaps_at(logits + first));
      SPECFX_UNROLL
      for (int lane = 0; lane < kDoubles; ++lane) {
        const int i = first + lane;
        if (bins[lane] == bin && i < row_.count_in(b) && keeps(logits[i], b * kBlock + i))
          found.push_back(entry(logits[i], b * kBlock + i));
      }
    }
  }

  // The last of `entries` such that those before it weigh less than `room`, or else the first.
  Entry last_within(std::vector<Entry>& entries, double room) const {
    const auto weight = [&](const Entry& e) { return std::exp(-row_.gap(double(e.logit))); };
    auto first = entries.begin(), end = entries.end();
    if (std::all_of(first, end, [&](const Entry& e) { return e.logit == first->logit; })) {
      const int64_t count = std::clamp(std::ceil(room / weight(*first)), 1., double(end - first));
      return sign_ > 0 ? first[count - 1] : end[-count];  // they were found in the order of ids
    }
    while (end - first > 1) {
      const auto middle = first + (end - first) / 2;
      std::nth_element(first, middle, end);
      double ahead = 0;
      for (auto at = first; at != middle; ++at) ahead += weight(*at);
      if (ahead < room) {
        room -= ahead, first = middle;
      } else {
        end = middle;
      }
    }
    return *first;
  }

  Logits<T>& row_;
  const int sign_;
  Entry last_{-Logits<T>::kInfinity, kAllTied};
};

}  // namespace specfx
