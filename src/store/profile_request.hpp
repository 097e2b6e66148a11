// How `stepscope profile` asks a live job for a profile: by a small file in the run's directory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace stepscope::store {

inline constexpr std::int64_t kMostProfiledSteps = 10;

struct ProfileRequest {
  std::int64_t id = 0;  ///< Tells one request from the next.
  std::int64_t steps = 0;

  bool operator==(const ProfileRequest&) const = default;
};

std::optional<ProfileRequest> read_profile_request(const std::filesystem::path& run);
/// Throws Error if it cannot be written.
void write_profile_request(const std::filesystem::path& run, const ProfileRequest& request);
void remove_profile_request(const std::filesystem::path& run);

}  // namespace stepscope::store
