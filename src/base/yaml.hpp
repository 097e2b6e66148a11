#pragma once

#include <string>

#include "base/json.hpp"

namespace stepscope {

/// Block-style YAML that a YAML 1.1 or 1.2 parser reads back as the same values.
std::string dump_yaml(const Json& mapping);

}  // namespace stepscope
