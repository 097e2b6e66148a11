#pragma once

#include <filesystem>

namespace stepscope::system {

/// Whether a preallocated file here can be written through a mapping. On network and
/// copy-on-write filesystems such a store can stall or raise SIGBUS.
bool is_safe_to_map(const std::filesystem::path& directory);

}  // namespace stepscope::system
