#include <fmt/format.h>

#include "present/formats/formats.hpp"

namespace stepscope::present {
namespace {

std::string text_cell(std::string text) {
  // Some spreadsheets skip blanks before they look for a formula.
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first != std::string::npos &&
      std::string_view("=+-@").find(text[first]) != std::string::npos) {
    text.insert(0, "'");
  }
  // Semicolons and tabs are quoted too, since they separate cells in some locales.
  if (text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace

std::string csv_line(const std::vector<Json>& cells) {
  std::string line;
  for (const Json& cell : cells) {
    if (&cell != &cells.front()) line += ',';
    if (cell.is_string()) {
      line += text_cell(cell.get<std::string>());
    } else if (cell.is_number_float()) {
      line += fmt::format("{}", cell.get<double>());  // With nan and inf, which JSON lacks.
    } else if (cell.is_primitive() && !cell.is_null()) {
      line += dump_json(cell);
    }
  }
  return line + '\n';
}

}  // namespace stepscope::present
