// Pieces of HTML. Text from a run enters a page only through `escape`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stepscope::present::html {

/// Safe as an element's text and as a quoted attribute's value.
std::string escape(std::string_view text);

/// `color` is the name of a CSS variable in report_style.hpp.
std::string swatch(std::string_view color, std::string_view label);

struct Part {
  std::string name;
  std::string color;
  double size = 0;
  std::string shown;  ///< The size, formatted.
};

/// One bar of parts side by side, on which `whole` is the full width.
std::string stacked_bar(const std::vector<Part>& parts, double whole);

/// The cells are HTML. `alignment` has an 'l' or an 'r' for each column, or a 'w' for one that
/// takes the spare width.
std::string table(std::string_view alignment, const std::vector<std::string>& titles,
                  const std::vector<std::vector<std::string>>& rows);

/// A card with a title and a line of explanation, or nothing if `body` is empty.
std::string card(std::string_view title, std::string_view note, const std::string& body);

}  // namespace stepscope::present::html
