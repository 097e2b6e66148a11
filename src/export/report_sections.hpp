// The bodies of the report's sections. Each is empty if the run has nothing for it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "analyze/summary.hpp"
#include "export/chart.hpp"
#include "export/html.hpp"
#include "store/layout.hpp"

namespace stepscope::present {

// report_figures.cpp
std::string time_html(const analyze::Summary& summary);
std::string memory_html(const analyze::Summary& summary);
std::string ranks_html(const analyze::Summary& summary);

// report_logged.cpp: what the lowest rank logged and sampled, which no Summary holds.
std::string metrics_html(const analyze::Summary& summary, const store::RunFiles& run);
std::string system_html(const analyze::Summary& summary, const store::RunFiles& run);
std::string config_html(const analyze::Summary& summary);

// report_devices.cpp. `samples` are of one rank, which `of_rank` names for the titles.
std::string devices_html(const analyze::Summary& summary,
                         const std::vector<store::DeviceSample>& samples,
                         const std::string& of_rank);

/// Cards in two columns.
inline std::string side_by_side(const std::string& cards) {
  return cards.empty() ? "" : R"(<div class="pair">)" + cards + "</div>";
}

}  // namespace stepscope::present
