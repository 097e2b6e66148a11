#pragma once

#include <span>
#include <string>

#include "analyze/artifacts.hpp"
#include "base/json.hpp"

namespace stepscope::present {

/// One manifest, as the summary and the trackers have it.
Json artifact_json(const analyze::Artifact& artifact);

/// The summary's `artifacts`.
Json artifacts_json(std::span<const analyze::Artifact> artifacts);

/// The section of `stepscope show`. Empty if there are none.
std::string artifacts_section(std::span<const analyze::Artifact> artifacts, bool color);

}  // namespace stepscope::present
