// The terminal, while `top` has it. Only screen.cc includes curses, whose macros take common names.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <vector>

#include "daemon/ctl/top_view.h"

struct screen;

namespace commpool::daemon::ctl {

enum class Key { kNone, kQuit, kResize, kUp, kDown, kPageUp, kPageDown, kHome, kEnd, kNextSection };

// The destructor puts the terminal back as it was.
class Screen {
 public:
  // Null unless standard input and output are a terminal that can move its cursor.
  static std::unique_ptr<Screen> Open();

  explicit Screen(::screen* terminal);
  Screen(const Screen&) = delete;
  ~Screen();

  std::size_t width() const;
  std::size_t height() const;

  // Shows these in place of what was there, cut to the screen.
  void Draw(const std::vector<ScreenLine>& rows);

  // A hang-up, SIGINT and SIGTERM read as kQuit.
  Key ReadKey(std::chrono::milliseconds timeout);

 private:
  ::screen* terminal_;
};

}  // namespace commpool::daemon::ctl
