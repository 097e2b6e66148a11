// How the processes below `stepscope run` find their launch and tell it what they recorded.
//
// The supervisor makes a directory, names it in the environment, and reads one file there when its
// command has ended. Processes append to that file: a kind, a tab, a value and a NUL for each
// entry.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace stepscope::system {

inline constexpr const char* kLaunchVariable = "_STEPSCOPE_LAUNCH";
inline constexpr std::string_view kChannelPrefix = ".launch-";

inline constexpr const char* kRunAnnouncement = "run";  ///< A run's own directory.
inline constexpr const char* kTimingLogAnnouncement = "timing_log";
inline constexpr const char* kNoteAnnouncement = "note";  ///< Why nothing may have been recorded.

struct Announcement {
  std::string kind;
  std::string value;

  bool operator==(const Announcement&) const = default;
};

/// The id of the launch that this process runs under, if any.
std::optional<std::string> launch_id();

/// An id for a new run of this process's launch: the launch's own, then with "-2", "-3" and so on.
/// Each rank takes the first that is for a job of its size and that no process of its rank has
/// taken, so the ranks of a job meet in one run. Nothing if there is no launch.
std::optional<std::string> claim_run_id(int rank, int world_size);

/// False if there is no launch to tell.
bool announce(const Announcement& announcement);

/// Each once, in the order in which they were last made.
std::vector<Announcement> read_announcements(const std::filesystem::path& channel);

}  // namespace stepscope::system
