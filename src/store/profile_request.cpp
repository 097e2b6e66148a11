#include "store/profile_request.hpp"

#include <fstream>

#include "stepscope/types.hpp"

namespace stepscope::store {
namespace {

constexpr const char* kRequestFile = "profile-request";

}  // namespace

// The last word shows that all of it has been written.
std::optional<ProfileRequest> read_profile_request(const std::filesystem::path& run) {
  const std::filesystem::path path = run / kRequestFile;
  if (std::error_code error; !std::filesystem::exists(path, error)) return std::nullopt;
  std::ifstream file(path);
  ProfileRequest request;
  char last = 0;
  file >> request.id >> request.steps >> last;
  const bool is_valid = last == '.' && request.steps >= 1 && request.steps <= kMostProfiledSteps;
  return is_valid ? std::optional(request) : std::nullopt;
}

void write_profile_request(const std::filesystem::path& run, const ProfileRequest& request) {
  std::ofstream file(run / kRequestFile);
  if (!(file << request.id << ' ' << request.steps << " .\n" << std::flush)) {
    throw Error("cannot write in '" + run.string() + "'; ask as the user who runs the job");
  }
}

void remove_profile_request(const std::filesystem::path& run) {
  std::error_code ignored;
  std::filesystem::remove(run / kRequestFile, ignored);
}

}  // namespace stepscope::store
