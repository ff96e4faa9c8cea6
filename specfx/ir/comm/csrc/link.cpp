// A round in steps, for Python. Each step does nothing if it has been taken, so that a round can be
// taken up again after an interrupt.
#include "link.h"

using namespace specfx::comm;

extern "C" {

int64_t specfx_segment_bytes(int size) { return sizeof(Header) + size * sizeof(Mailbox); }

void specfx_post(Link& link) {
  if (link.phase != kReady) return;
  link.fill(Alone{}, link.outgoing, 0);
  link.post_with_label();
}

void specfx_meet(Link& link) {
  specfx_post(link);
  if (link.phase == kPosted) link.meet();
}

void specfx_take(Link& link) {
  if (link.phase != kMet) return;
  link.phase = kDone;
  const auto read = [&](int64_t piece) { link.copy_piece(Alone{}, piece, link.incoming); };
  link.take(Alone{}, link.outgoing, read);
}

// Of the round that has been met, or of one `ahead`. Null if that rank has not posted it.
const Slot* specfx_slot(const Link& link, int of, int ahead) {
  return link.has_posted(of, link.posted + ahead) ? &link.slot(of, link.posted + ahead) : nullptr;
}

}  // extern "C"
