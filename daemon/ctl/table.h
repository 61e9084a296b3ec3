// Lays text out in a terminal's cells. Whatever goes in, what comes out is safe to show.
#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <vector>

namespace commpool::daemon::ctl {

inline constexpr std::size_t kAnyWidth = std::numeric_limits<std::size_t>::max();

// Labels are UTF-8 whatever the user's locale is. Call it before any thread starts.
void UseUtf8();

// How many cells `text` takes. REQUIRES: it came from this file, or from Printable().
std::size_t Width(const std::string& text);

// `text`, ending in an ellipsis if it had to be cut to `width` cells.
std::string Clip(const std::string& text, std::size_t width);

// Breaks `text` at spaces into lines of at most `width` cells, `indent` of which are blank.
std::vector<std::string> Wrap(const std::string& text, std::size_t indent, std::size_t width);

struct Cell {
  enum Kind { kWord, kNumber, kLabel };

  const char* title;  // Of its column.
  std::string text;
  Kind kind = kWord;  // Numbers go to the right. Only labels are cut to make a table fit.
};

using Row = std::vector<Cell>;

// The line of titles, then one for each row, or no lines if there are no rows. An empty cell is
// "-".
std::vector<std::string> Align(std::vector<Row> rows, std::size_t width = kAnyWidth);

// The same, with `row_of(item)` for each item.
template <typename Items, typename RowOf>
std::vector<std::string> Align(const Items& items, std::size_t width, RowOf row_of) {
  std::vector<Row> rows;
  rows.reserve(items.size());
  for (const auto& item : items) rows.push_back(row_of(item));
  return Align(std::move(rows), width);
}

// Ends each with a newline.
std::string JoinLines(const std::vector<std::string>& lines);

}  // namespace commpool::daemon::ctl
