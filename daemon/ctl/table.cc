#include "daemon/ctl/table.h"

#include <algorithm>
#include <clocale>
#include <cwchar>
#include <numeric>
#include <string_view>

#include "daemon/base/text.h"

namespace commpool::daemon::ctl {
namespace {

struct Extent {
  std::size_t bytes = 0;
  std::size_t cells = 0;
};

// The longest start of `text` that takes at most `width` cells.
Extent Fit(std::string_view text, std::size_t width) {
  Extent extent;
  while (extent.bytes < text.size()) {
    const std::string_view rest = text.substr(extent.bytes);
    std::mbstate_t state{};
    wchar_t character = L'?';
    const std::size_t bytes = std::mbrtowc(&character, rest.data(), rest.size(), &state);
    const int known = ::wcwidth(character);
    const std::size_t cells = known < 0 ? 1 : known;
    if (extent.cells + cells > width) break;
    extent.bytes += bytes == 0 || bytes > rest.size() ? 1 : bytes;
    extent.cells += cells;
  }
  return extent;
}

// Narrows the widest label, a cell at a time, until `widths` add up to `room` or none can give.
void Squeeze(const Row& columns, std::vector<std::size_t>& widths, std::size_t room) {
  for (std::size_t total = std::reduce(widths.begin(), widths.end()); total > room; --total) {
    std::size_t* widest = nullptr;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      if (columns[i].kind != Cell::kLabel || widths[i] <= Width(columns[i].title)) continue;
      if (widest == nullptr || widths[i] > *widest) widest = &widths[i];
    }
    if (widest == nullptr) return;
    --*widest;
  }
}

}  // namespace

void UseUtf8() { std::setlocale(LC_CTYPE, "C.UTF-8"); }

std::size_t Width(const std::string& text) { return Fit(text, kAnyWidth).cells; }

std::string Clip(const std::string& text, std::size_t width) {
  std::string shown = Printable(text);
  if (Width(shown) <= width) return shown;
  return width == 0 ? "" : shown.substr(0, Fit(shown, width - 1).bytes) + "…";
}

std::vector<std::string> Wrap(const std::string& text, std::size_t indent, std::size_t width) {
  const std::size_t room = std::max(width, indent + 2) - indent;  // The widest character takes 2.
  std::vector<std::string> lines;
  for (std::string rest = Printable(text); !rest.empty();) {
    std::size_t end = Fit(rest, room).bytes;
    const std::size_t space = rest.rfind(' ', end);
    if (end < rest.size() && space != std::string::npos && space > 0) end = space;
    lines.push_back(std::string(indent, ' ') + rest.substr(0, end));
    rest.erase(0, rest.find_first_not_of(' ', end));
  }
  return lines;
}

std::vector<std::string> Align(std::vector<Row> rows, std::size_t width) {
  if (rows.empty()) return {};
  Row columns = rows.front();
  for (Cell& cell : columns) cell.text = cell.title;
  rows.insert(rows.begin(), columns);

  std::vector<std::size_t> widths(columns.size());
  for (Row& row : rows) {
    for (std::size_t i = 0; i < columns.size(); ++i) {
      row[i].text = row[i].text.empty() ? "-" : Printable(row[i].text);
      widths[i] = std::max(widths[i], Width(row[i].text));
    }
  }
  const std::size_t gaps = columns.size() - 1;
  const std::size_t gap = std::reduce(widths.begin(), widths.end()) + 2 * gaps <= width ? 2 : 1;
  Squeeze(columns, widths, width - std::min(width, gap * gaps));

  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const std::string cell = Clip(row[i].text, widths[i]);
      const std::string padding(widths[i] - std::min(widths[i], Width(cell)), ' ');
      line += columns[i].kind == Cell::kNumber ? padding + cell : cell + padding;
      line.append(gap, ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    lines.push_back(Clip(line, width));
  }
  return lines;
}

std::string JoinLines(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text.append(line).push_back('\n');
  return text;
}

}  // namespace commpool::daemon::ctl
