#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "base/units.hpp"
#include "present/terminal/table.hpp"

namespace stepscope::present {

Style style_of(Status status) {
  if (status == Status::finished) return Style::green;
  return status == Status::running ? Style::yellow : Style::red;
}

bool wants_color(int fd) {
  const char* no_color = std::getenv("NO_COLOR");
  const char* terminal = std::getenv("TERM");
  return ::isatty(fd) == 1 && (no_color == nullptr || *no_color == 0) &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

std::string paint(std::string_view text, Style style, bool color) {
  constexpr std::array<std::string_view, 7> kCodes = {"", "1", "2", "31", "32", "33", "36"};
  if (!color || style == Style::plain || text.empty()) return printable(text);
  return "\x1b[" + std::string(kCodes[static_cast<std::size_t>(style)]) + "m" + printable(text) +
         "\x1b[0m";
}

std::string bar(double share) {
  constexpr std::array<std::string_view, 8> kPartial = {"", "▏", "▎", "▍", "▌", "▋", "▊", "▉"};
  if (!(share > 0)) return {};
  const auto eighths = static_cast<std::size_t>(std::lround(std::min(share, 1.0) * 20 * 8));
  std::string text;
  for (std::size_t i = 0; i < eighths / 8; ++i) text += "█";
  return text.append(kPartial[eighths % 8]);
}

std::string wrap(std::string_view text, std::size_t indent, std::size_t width) {
  std::string out;
  std::size_t column = 0;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(' '), text.size());
    const std::string word = printable(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (column > 0 && column + 1 + display_width(word) > width) {
      out += '\n';
      column = 0;
    }
    const std::size_t gap = column == 0 ? indent : 1;
    out.append(gap, ' ').append(word);
    column += gap + display_width(word);
  }
  return out + "\n";
}

Table::Table(std::string alignment, const std::vector<std::string>& titles)
    : alignment_(std::move(alignment)) {
  if (titles.empty()) return;
  add({{titles.front(), Style::bold}});
  for (std::size_t i = 1; i < titles.size(); ++i) rows_[0].push_back({titles[i], Style::dim});
}

std::string Table::render(bool color) const {
  const auto width_of = [](const Cell& cell) { return display_width(printable(cell.text)); };
  // A longer cell sticks out. Padding every row to match it could take gigabytes.
  constexpr std::size_t kWidestColumn = 160;
  std::vector<std::size_t> widths(alignment_.size());
  for (const std::vector<Cell>& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(width_of(row[i]), kWidestColumn));
  }
  std::string out;
  for (const std::vector<Cell>& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::size_t padding = widths[i] - std::min(width_of(row[i]), widths[i]);
      const std::size_t before = alignment_[i] == 'r' ? padding : 0;
      line.append(before, ' ').append(paint(row[i].text, row[i].style, color));
      line.append(padding - before + 2, ' ');
    }
    out.append(line, 0, line.find_last_not_of(' ') + 1).append("\n");
  }
  return out;
}

}  // namespace stepscope::present
