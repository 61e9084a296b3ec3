#include "daemon/ctl/screen.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>

#include "common/posix.h"
#include "daemon/ctl/table.h"

#define NCURSES_NOMACROS
#include <curses.h>

namespace commpool::daemon::ctl {
namespace {

std::atomic<bool> told_to_quit = false;

void DefineColours() {
  if (!::has_colors() || !Environment("NO_COLOR").empty()) return;
  ::start_color();
  const short background = ::use_default_colors() == OK ? -1 : COLOR_BLACK;
  const auto define = [background](Style style, short colour) {
    ::init_pair(static_cast<short>(style), colour, background);
  };
  define(Style::kTitle, COLOR_CYAN);
  define(Style::kGood, COLOR_GREEN);
  define(Style::kClaim, COLOR_MAGENTA);
  define(Style::kIdle, COLOR_BLUE);
  define(Style::kWarning, COLOR_YELLOW);
  define(Style::kAlarm, COLOR_RED);
}

void Use(Style style) {
  attr_t emphasis = A_NORMAL;
  if (style == Style::kTitle) emphasis = A_REVERSE;
  if (style == Style::kFaint) emphasis = A_DIM;
  if (style == Style::kAlarm) emphasis = A_BOLD;
  const bool coloured = COLOR_PAIRS > 0 && style > Style::kFaint;
  ::attr_set(emphasis, coloured ? static_cast<short>(style) : short{0}, nullptr);
}

Key Translate(int key) {
  using enum Key;
  static const std::map<int, Key> keys = {
      {'q', kQuit},     {'Q', kQuit},         {KEY_RESIZE, kResize},
      {KEY_UP, kUp},    {'k', kUp},           {KEY_DOWN, kDown},
      {'j', kDown},     {KEY_PPAGE, kPageUp}, {KEY_NPAGE, kPageDown},
      {' ', kPageDown}, {KEY_HOME, kHome},    {'g', kHome},
      {KEY_END, kEnd},  {'G', kEnd},          {'\t', kNextSection}};
  return keys.contains(key) ? keys.at(key) : kNone;
}

}  // namespace

std::unique_ptr<Screen> Screen::Open() {
  if (::isatty(STDIN_FILENO) == 0 || ::isatty(STDOUT_FILENO) == 0) return nullptr;
  SCREEN* terminal = ::newterm(nullptr, stdout, stdin);
  if (terminal == nullptr) return nullptr;
  auto screen = std::make_unique<Screen>(terminal);
  return ::tigetstr("cup") == nullptr ? nullptr : std::move(screen);
}

Screen::Screen(::screen* terminal) : terminal_(terminal) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    std::signal(number, [](int) { told_to_quit = true; });
  }
  ::cbreak();
  ::noecho();
  ::keypad(stdscr, true);
  ::nodelay(stdscr, true);
  ::curs_set(0);
  DefineColours();
}

Screen::~Screen() {
  ::endwin();
  ::delscreen(terminal_);
}

std::size_t Screen::width() const { return std::max(::getmaxx(stdscr), 1); }
std::size_t Screen::height() const { return std::max(::getmaxy(stdscr), 1); }

void Screen::Draw(const std::vector<ScreenLine>& rows) {
  ::erase();
  for (std::size_t y = 0; y < std::min(rows.size(), height()); ++y) {
    ::move(static_cast<int>(y), 0);
    std::size_t room = width();
    for (const Span& span : rows[y]) {
      std::string text = Clip(span.text, room);
      if (span.style == Style::kTitle) text.append(room - Width(text), ' ');
      room -= Width(text);
      Use(span.style);
      ::addstr(text.c_str());
    }
  }
  Use(Style::kPlain);
  ::refresh();
}

Key Screen::ReadKey(std::chrono::milliseconds timeout) {
  int key = ::getch();
  if (key == ERR) {
    // Not curses' own wait, which would spin on a terminal that has hung up.
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    ::poll(&input, 1, static_cast<int>(timeout.count()));
    if ((input.revents & (POLLHUP | POLLERR | POLLNVAL)) != 0) return Key::kQuit;
    key = ::getch();
  }
  return told_to_quit ? Key::kQuit : Translate(key);
}

}  // namespace commpool::daemon::ctl
