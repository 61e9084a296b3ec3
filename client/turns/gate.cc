#include "client/turns/gate.h"

#include <memory>

#include "client/turns/base.h"

namespace commpool::turns {
namespace {

constinit Gate the_gate;
constinit thread_local int pass_depth = 0;

}  // namespace

Gate& Gate::Get() { return the_gate; }

void Gate::Reset() { std::construct_at(&the_gate); }

Gate::Pass::Pass(IfClosed if_closed) {
  if (pass_depth == 0) entered_ = the_gate.Enter(if_closed);
  if (entered_) ++pass_depth;
}

Gate::Pass::~Pass() {
  if (entered_ && --pass_depth == 0) --the_gate.inside_;
}

bool Gate::Enter(Pass::IfClosed if_closed) {
  for (++inside_; closed_; ++inside_) {
    --inside_;
    if (if_closed == Pass::IfClosed::kGiveUp || abandoned_) return false;
    Knock();
  }
  used_.store(true, std::memory_order_relaxed);
  return true;
}

bool Gate::Knock() {
  ++waiting_;
  const bool open = PollFor(Seconds(0.1), [this] { return !closed_; });
  --waiting_;
  return open;
}

}  // namespace commpool::turns
