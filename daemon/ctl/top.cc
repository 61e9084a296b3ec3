// `commpoolctl top`: asks the daemon again and again, and scrolls through the answer.
#include <algorithm>
#include <condition_variable>
#include <exception>
#include <iostream>
#include <thread>

#include "common/mutex.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/screen.h"

namespace commpool::daemon::ctl {
namespace {

constexpr std::chrono::seconds kCallTimeout(3);
constexpr std::chrono::milliseconds kKeyWait(50);
constexpr std::size_t kWidthWithoutTerminal = 100;

struct Reading {
  Snapshot snapshot;
  std::string trouble;  // If not empty, why there is nothing else.
};

// Reads on a thread of its own, so that the keys work while the daemon is silent.
class Reader {
 public:
  explicit Reader(const Options& options)
      : thread_([this, &options](const std::stop_token& stop) { Run(options, stop); }) {}

  // Nullopt if there is none since the last call. Throws a Refusal, which would only be repeated.
  std::optional<Reading> TakeNew() {
    const MutexLock lock(mutex_);
    if (refusal_) std::rethrow_exception(refusal_);
    return std::exchange(latest_, std::nullopt);
  }

 private:
  void Run(const Options& options, const std::stop_token& stop) {
    std::condition_variable_any never;
    while (!stop.stop_requested()) {
      Reading reading;
      try {
        reading.snapshot = TakeSnapshot(options.dir, options.pools, kCallTimeout, stop);
      } catch (const Refusal&) {
        const MutexLock lock(mutex_);
        refusal_ = std::current_exception();
        return;
      } catch (const Failure& failure) {
        reading.trouble = failure.what();
      }
      const MutexLock lock(mutex_);
      latest_ = std::move(reading);
      never.wait_for(mutex_, stop, ParseDuration(options.interval), [] { return false; });
    }
  }

  Mutex mutex_;
  std::optional<Reading> latest_ COMMPOOL_GUARDED_BY(mutex_);
  std::exception_ptr refusal_ COMMPOOL_GUARDED_BY(mutex_);
  std::jthread thread_;  // Last, so that it ends first.
};

bool IsTitle(const ScreenLine& line) { return !line.empty() && line[0].style == Style::kTitle; }

// The first line to show after `key`, when `page` lines fit.
std::size_t Scroll(const View& view, std::size_t first, std::size_t page, Key key) {
  const std::size_t last = view.body.size() - std::min(view.body.size(), page);
  const std::size_t stride = std::max<std::size_t>(page, 2) - 1;  // A title covers one line.
  if (key == Key::kUp) first -= std::min<std::size_t>(first, 1);
  if (key == Key::kDown) ++first;
  if (key == Key::kPageUp) first -= std::min(first, stride);
  if (key == Key::kPageDown) first += stride;
  if (key == Key::kHome) first = 0;
  if (key == Key::kEnd) first = last;
  if (key == Key::kNextSection) {
    if (first >= last) return 0;
    ++first;
    while (first < last && !IsTitle(view.body[first])) ++first;
  }
  return std::min(first, last);
}

std::vector<ScreenLine> Frame(const View& view, std::size_t first, std::size_t page) {
  const std::size_t end = std::min(view.body.size(), first + page);
  std::vector<ScreenLine> rows = {view.heading};
  for (std::size_t i = first; i < end; ++i) rows.push_back(view.body[i]);
  // The titles of a section stay in sight while its rows are.
  if (end > first + 1 && !view.body[first].empty()) {
    std::size_t title = first;
    while (title > 0 && !IsTitle(view.body[title])) --title;
    if (IsTitle(view.body[title])) rows[1] = view.body[title];
  }
  rows.resize(page + 1);
  std::string keys = "q quit";
  if (view.body.size() > page) {
    keys += Cat("  lines ", first + 1, "-", end, " of ", view.body.size(),
                "  Up/Down/PgUp/PgDn/Home/End scroll  Tab section");
  }
  rows.push_back({{keys, Style::kFaint}});
  return rows;
}

void Follow(Screen& screen, const Options& options) {
  Reader reader(options);
  std::optional<Reading> reading;
  View view{.heading = {{"Asking commpoold."}}};
  std::size_t first = 0;
  for (Key key = Key::kResize; key != Key::kQuit; key = screen.ReadKey(kKeyWait)) {
    std::optional<Reading> news = reader.TakeNew();
    if (!news && key == Key::kNone) continue;
    const bool stale = news || key == Key::kResize;
    if (news) reading = std::move(news);
    if (reading && stale) {
      view = reading->trouble.empty() ? Compose(reading->snapshot, screen.width())
                                      : ComposeTrouble(reading->trouble, screen.width());
    }
    const std::size_t page = std::max<std::size_t>(screen.height(), 3) - 2;
    first = Scroll(view, first, page, key);
    screen.Draw(Frame(view, first, page));
  }
}

void PrintLine(const ScreenLine& line) {
  for (const Span& span : line) std::cout << span.text;
  std::cout << "\n";
}

}  // namespace

int Top(const Options& options) {
  if (const std::unique_ptr<Screen> screen = options.json ? nullptr : Screen::Open()) {
    Follow(*screen, options);
    return kDone;
  }
  const Snapshot snapshot = TakeSnapshot(options.dir, options.pools);
  if (options.json) {
    std::cout << TopJson(snapshot);
    return kDone;
  }
  const View view = Compose(snapshot, kWidthWithoutTerminal);
  PrintLine(view.heading);
  std::ranges::for_each(view.body, PrintLine);
  return kDone;
}

}  // namespace commpool::daemon::ctl
