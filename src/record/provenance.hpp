// What a run needs beside its configuration in order to be repeated.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "store/notes.hpp"

namespace stepscope::record {

/// What only an adapter knows.
struct Software {
  std::map<std::string, std::string> packages{};  ///< Versions by name.
  std::vector<std::string> accelerators{};
};

/// The JSON of the `environment` note: packages, git commit and hardware.
std::string environment_json(const Software& software);

/// Writes the attempt's YAML file. A failure is not reported: the log beside it holds the same.
void write_config_file(const std::filesystem::path& run, const store::ProcessNote& process,
                       const std::string& config_json, const std::string& environment);

}  // namespace stepscope::record
