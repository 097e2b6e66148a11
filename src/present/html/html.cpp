#include <fmt/format.h>

#include "base/units.hpp"
#include "present/html/html.hpp"

namespace stepscope::present::html {

std::string escape(std::string_view text) {
  std::string out;
  for (const char c : printable(text)) {
    if (std::string_view("&<>\"'").find(c) == std::string_view::npos) {
      out += c;
    } else {
      out += fmt::format("&#{};", static_cast<int>(c));
    }
  }
  return out;
}

std::string swatch(std::string_view color, std::string_view label) {
  return fmt::format(R"html(<span class="key"><i style="background:var(--{})"></i>{}</span>)html",
                     color, escape(label));
}

std::string stacked_bar(const std::vector<Part>& parts, double whole) {
  std::string out = R"(<div class="bar">)";
  for (const Part& part : parts) {
    if (part.size <= 0 || whole <= 0) continue;
    out +=
        fmt::format(R"html(<i style="width:{:.2f}%;background:var(--{})" title="{}: {}"></i>)html",
                    100 * part.size / whole, part.color, escape(part.name), escape(part.shown));
  }
  return out + "</div>";
}

std::string table(std::string_view alignment, const std::vector<std::string>& titles,
                  const std::vector<std::vector<std::string>>& rows) {
  if (rows.empty()) return {};
  const auto line = [alignment](std::string_view tag, const std::vector<std::string>& cells) {
    std::string out = "<tr>";
    for (std::size_t i = 0; i < cells.size(); ++i) {
      out += fmt::format(R"(<{0} class="{1}">{2}</{0}>)", tag, alignment[i], cells[i]);
    }
    return out + "</tr>\n";
  };
  std::string out = R"(<div class="scroll"><table>)" + (titles.empty() ? "" : line("th", titles));
  for (const std::vector<std::string>& row : rows) out += line("td", row);
  return out + "</table></div>";
}

std::string card(std::string_view title, std::string_view note, const std::string& body) {
  if (body.empty()) return {};
  return fmt::format("<article><h3>{}</h3>{}{}</article>\n", escape(title),
                     note.empty() ? "" : R"(<p class="note">)" + escape(note) + "</p>", body);
}

}  // namespace stepscope::present::html
