// Rounds of labelled messages between the ranks of one host, through a segment that they all map.
// link.py mirrors Label, Span, Link and the enums.
//
// In a round a rank fills one of its two slots, counts up `posted`, waits until every rank has, and
// reads their slots in place. Two slots are enough: a rank posts round n + 2 only after all have
// posted n + 1, and so have read n. Data that outgrows a slot follows in rounds without labels.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <ctime>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace specfx::comm {

constexpr int kMaxRanks = 128;
constexpr int64_t kLine = 64, kSlotBytes = 1 << 20;
// A wait spins, then lets others have its core, and then sleeps between looks at its peer's health.
constexpr double kSpinSeconds = 20e-6, kYieldSeconds = 2e-3, kSleepSeconds = 50e-3;

enum Phase : int32_t { kReady, kPosted, kMet, kDone };
enum Outcome : int32_t { kAlike, kUnlike, kStalled, kEnded };

struct Label {
  uint32_t kind, is_first, notes, device_work, length;
  char text[1004];

  bool is_like(const Label& other) const {
    return kind == other.kind && notes == other.notes && length == other.length &&
           !std::memcmp(text, other.text, length);
  }
};

struct Span {
  char* data;
  int64_t bytes;
};

struct Slot {
  Label label;
  int64_t bytes[kMaxRanks];  // for each rank, in all pieces together
  int64_t stride;            // between the ranks' parts; 0 if all read the same
  int64_t pieces;
  alignas(kLine) char data[kSlotBytes];

  int64_t piece_bytes() const { return stride ? stride : kSlotBytes; }
};

struct Mailbox {
  alignas(kLine) std::atomic<uint32_t> posted;
  alignas(kLine) std::atomic<uint32_t> sleepers;
  Slot slots[2];
};

// The ranks' mailboxes follow it.
struct alignas(kLine) Header {
  char token[16];
  std::atomic<int32_t> lost;  // by some rank that gave up: 4 * the peer + the outcome
};

// Who copies: one thread, or all of a kernel's, which then meet at `barrier`.
struct Alone {
  static constexpr int thread = 0, threads = 1;
  void barrier() const {}
};

// What a piece holds of one rank's data: `bytes` at `data`, which belong at `offset`.
struct Piece {
  const char* data;
  int64_t offset, bytes;
};

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

inline void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
#if defined(__linux__)
  const timespec limit{0, long(kSleepSeconds * 1e9)};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
#endif
}

inline void wake_all(std::atomic<uint32_t>& word) {
#if defined(__linux__)
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

template <class Team>
void copy(const Team& team, char* to, const char* from, int64_t bytes) {
  const int64_t share = (bytes / team.threads / kLine + 1) * kLine, begin = team.thread * share;
  if (begin < bytes && to != from)
    std::memcpy(to + begin, from + begin, std::min(share, bytes - begin));
}

// One rank's end, in its own memory.
struct Link {
  Header* segment;
  double timeout;
  int32_t rank, size, descriptor;
  uint32_t posted;
  Phase phase;
  Outcome outcome;
  int32_t peer;    // that has stalled or ended
  int32_t agreed;  // counts the rounds of kernels whose labels were alike
  int64_t pieces;  // of the round that has been met
  Label label;
  Span outgoing[kMaxRanks], incoming[kMaxRanks];

  Mailbox& mailbox(int of) const { return reinterpret_cast<Mailbox*>(segment + 1)[of]; }
  Slot& slot(int of, uint32_t round) const { return mailbox(of).slots[round % 2]; }

  // Copies a piece of `parts`, one for each rank, to the next slot.
  template <class Team>
  void fill(const Team& team, const Span* parts, int64_t piece) const {
    const auto is_first = [&](Span part) {
      return part.data == parts->data && part.bytes == parts->bytes;
    };
    const bool is_common = std::all_of(parts, parts + size, is_first);
    const int64_t stride = is_common ? 0 : kSlotBytes / size / kLine * kLine;
    const int64_t room = stride ? stride : kSlotBytes, offset = piece * room;
    Slot& own = slot(rank, posted + 1);
    int64_t longest = 0;
    for (int to = 0; to < (is_common ? 1 : size); ++to) {
      if (to == rank && !is_common) continue;
      const int64_t bytes = std::clamp<int64_t>(parts[to].bytes - offset, 0, room);
      copy(team, own.data + to * stride, parts[to].data + offset, bytes);
      longest = std::max(longest, parts[to].bytes);
    }
    if (team.thread) return;
    own.stride = stride, own.pieces = (longest + room - 1) / room;
    for (int to = 0; to < size; ++to) own.bytes[to] = parts[to].bytes;
  }

  void post() {
    Mailbox& own = mailbox(rank);
    own.posted.store(++posted);
    if (own.sleepers.load()) wake_all(own.posted);
  }

  void post_with_label() {
    std::memcpy(&slot(rank, posted + 1).label, &label, offsetof(Label, text) + label.length);
    post();
    phase = kPosted;
  }

  // Waits for the others' first pieces, and compares the labels.
  void meet() {
    phase = kMet, pieces = 1;
    if (!wait_for_all()) return;
    for (int from = 0; from < size; ++from) {
      if (!label.is_like(slot(from, posted).label)) outcome = kUnlike;
      pieces = std::max(pieces, slot(from, posted).pieces);
    }
  }

  Piece piece_from(int from, int64_t piece) const {
    const Slot& theirs = slot(from, posted);
    const int64_t room = theirs.piece_bytes(), offset = piece * room;
    const int64_t bytes = std::clamp<int64_t>(theirs.bytes[rank] - offset, 0, room);
    return {theirs.data + rank * theirs.stride, offset, bytes};
  }

  // After a meeting with like labels: calls read(piece) while each piece lies in the slots.
  template <class Team, class Read>
  bool take(const Team& team, const Span* parts, Read read) {
    read(0);
    for (int64_t piece = 1, count = pieces; piece < count; ++piece) {
      fill(team, parts, piece);
      team.barrier();
      if (!team.thread) post(), wait_for_all();
      team.barrier();
      if (outcome != kAlike) return false;
      read(piece);
    }
    return true;
  }

  template <class Team>
  void copy_piece(const Team& team, int64_t piece, const Span* places) const {
    for (int from = 0; from < size; ++from) {
      if (from == rank) continue;
      const Piece theirs = piece_from(from, piece);
      const int64_t bytes = std::min(theirs.bytes, places[from].bytes - theirs.offset);
      copy(team, places[from].data + theirs.offset, theirs.data, bytes);
    }
  }

  bool has_posted(int of, uint32_t round) const {
    return int32_t(mailbox(of).posted.load(std::memory_order_acquire) - round) >= 0;
  }

  // Each rank locks one byte of the segment's file, and the system unlocks it when the rank ends.
  bool has_ended(int of) const {
    struct flock lock {};
    lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = of, lock.l_len = 1;
    return !fcntl(descriptor, F_GETLK, &lock) && lock.l_type == F_UNLCK;
  }

  bool wait_for_all() {
    outcome = kAlike;
    for (int of = 0; of < size; ++of) {
      if (const int32_t lost = has_posted(of, posted) ? 0 : wait_for(of)) {
        segment->lost.store(lost);
        peer = lost / 4, outcome = Outcome(lost % 4);
        return false;
      }
    }
    return true;
  }

  // Returns 0, or what `Header::lost` is to say.
  int32_t wait_for(int of) const {
    Mailbox& theirs = mailbox(of);
    for (const double start = now(); !has_posted(of, posted);) {
      const double waited = now() - start;
      if (waited < kSpinSeconds) continue;
      if (waited < kYieldSeconds) {
        sched_yield();
        continue;
      }
      const int32_t lost = has_ended(of) ? 4 * of + kEnded : waited > timeout ? 4 * of + kStalled : 0;
      if (has_posted(of, posted)) break;  // just before it ended
      if (const int32_t known = segment->lost.load(); known || lost) return known ? known : lost;
      ++theirs.sleepers;
      sleep_while(theirs.posted, posted - 1);
      --theirs.sleepers;
    }
    return 0;
  }
};

}  // namespace specfx::comm
