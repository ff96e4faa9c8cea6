// Runs a list of kernel calls in one parallel region, so that threads wake once for all of them.
#include <omp.h>

#include <atomic>

#include "attention.h"
#include "collectives.h"
#include "experts.h"
#include "indexer.h"
#include "linear.h"
#include "masked_attention.h"
#include "paged_attention.h"
#include "pointwise.h"
#include "recurrent.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"

namespace specfx {

using Function = void (*)(const Task&);
using Finder = Function (*)(const Call&);

namespace {

// Null for those that are built into the other library.
template <class T>
constexpr Function kFunctions[] = {SPECFX_FUNCTIONS};

Function function_for(const Call& call) {
  const int64_t dtype = call.operands[0].dtype;
  if (dtype == kBfloat16) return kFunctions<BF16>[call.function];
  return dtype == kFloat16 ? kFunctions<F16>[call.function] : kFunctions<float>[call.function];
}

enum Status { SPECFX_STATUSES };

struct alignas(kCacheLine) Counter {
  std::atomic<int64_t> value{0};
};

}  // namespace
}  // namespace specfx

#define SPECFX_EXPORT extern "C" __attribute__((visibility("default")))

SPECFX_EXPORT specfx::Function specfx_find(const specfx::Call& call) {
  return specfx::function_for(call);
}

// `packed` is the `specfx_find` of the library for packed weights, if any call needs that. It starts
// at the call `next`, and leaves there the one of a round that the ranks must repeat.
SPECFX_EXPORT int specfx_run(const specfx::Call* calls, int count, char* const* bases, int threads,
                             specfx::Finder packed, specfx::comm::Link* link, int* next) {
  using namespace specfx;
  std::atomic<int> status{kOk};
  const int first = *next;
  Counter taken[2];  // this call's, and the next one's
#pragma omp parallel num_threads(threads)
  {
    static thread_local Workspace workspace;
    for (int64_t i = first; i < count; ++i) {
      // After a failure the threads still meet at every barrier, or they would hang.
      if (i > first) {
#pragma omp barrier
      }
      if (omp_get_thread_num() == 0) taken[(i + 1) % 2].value.store(0, std::memory_order_relaxed);
      if (status.load(std::memory_order_relaxed) != kOk) continue;
      try {
        const Function own = function_for(calls[i]), function = own ? own : packed(calls[i]);
        function({calls[i], bases, omp_get_thread_num(), omp_get_num_threads(), workspace,
                  taken[i % 2].value, link});
      } catch (const std::bad_alloc&) {
        status = kOutOfMemory;
      } catch (const std::out_of_range&) {
        status = kBadSlot;
      } catch (const Unmet&) {
        status = kUnmet;
        if (omp_get_thread_num() == 0) *next = i;
      } catch (const BadId&) {
        status = kBadId;
      } catch (const BadSetting& setting) {
        status = kBadSetting + setting.index;
      }
    }
  }
  return status;
}

// Reads memory as fast as the threads can, which is the limit that benchmarks compare a step with.
SPECFX_EXPORT float specfx_read(const char* const* begins, const int64_t* bytes, int64_t count,
                                int threads) {
  using namespace specfx;
  constexpr int64_t kStreams = tile_width(1), kPiece = 4 << 20;
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Bits seen{};
    for (int64_t i = 0; i < count; ++i) {
      // In pieces, as the kernels do, or the slower core would set the pace.
#pragma omp for schedule(dynamic) nowait
      for (int64_t first = 0; first < bytes[i]; first += kPiece) {
        const int64_t length = std::min(kPiece, bytes[i] - first) / kStreams;
        for (int64_t at = first; at + kCacheLine <= first + length; at += kCacheLine) {
          for (int stream = 0; stream < kStreams; ++stream) {
            const char* line = begins[i] + stream * length + at;
            __builtin_prefetch(line + kReadAhead / kStreams, 0, 2);
            for (int part = 0; part < kCacheLine; part += sizeof(Bits))
              seen ^= read<Bits>(line + part);
          }
        }
      }
    }
    total += sum((Vec)seen);
  }
  return total;
}
