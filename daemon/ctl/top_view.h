// What `commpoolctl top` draws. It knows nothing of the terminal but its width.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "daemon/ctl/snapshot.h"

namespace commpool::daemon::ctl {

enum class Style { kPlain, kFaint, kTitle, kGood, kClaim, kIdle, kWarning, kAlarm };

struct Span {
  std::string text;  // Safe to show.
  Style style = Style::kPlain;
};

using ScreenLine = std::vector<Span>;

struct View {
  ScreenLine heading;
  // Pools, waiters, holders and leases. Each section begins with a line in Style::kTitle.
  std::vector<ScreenLine> body;
};

View Compose(const Snapshot& snapshot, std::size_t width);

// In place of figures that may no longer be true.
View ComposeTrouble(const std::string& message, std::size_t width);

}  // namespace commpool::daemon::ctl
