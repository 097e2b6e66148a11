#include "system/launch_channel.hpp"

#include <fcntl.h>

#include <cstdlib>

#include "base/file.hpp"
#include "system/text_file.hpp"

namespace stepscope::system {
namespace {

constexpr const char* kAnnouncementsFile = "announcements";

std::filesystem::path own_channel() {
  const char* path = std::getenv(kLaunchVariable);
  return path != nullptr ? path : "";
}

}  // namespace

std::optional<std::string> launch_id() {
  const std::string name = own_channel().filename();
  if (!name.starts_with(kChannelPrefix)) return std::nullopt;
  return name.substr(kChannelPrefix.size());
}

std::optional<std::string> claim_run_id(int rank, int world_size) {
  const std::optional<std::string> launch = launch_id();
  const std::string size = std::to_string(world_size);
  for (int number = 1; launch; ++number) {
    // A symbolic link is made with its content in one step, also on NFS.
    const std::string claim = own_channel() / ("run" + std::to_string(number));
    std::error_code error;
    std::filesystem::create_symlink(size, claim, error);
    if (error && error != std::errc::file_exists) break;
    if (std::filesystem::read_symlink(claim, error) != size) continue;
    std::filesystem::create_symlink(size, claim + "-rank" + std::to_string(rank), error);
    if (!error) return number == 1 ? *launch : *launch + "-" + std::to_string(number);
    if (error != std::errc::file_exists) break;
  }
  return std::nullopt;
}

bool announce(const Announcement& announcement) {
  if (!launch_id()) return false;
  const File file(::open((own_channel() / kAnnouncementsFile).c_str(),
                         O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  const std::string entry = announcement.kind + '\t' + announcement.value + '\0';
  std::string_view rest = entry;
  return file && file.write(rest);
}

std::vector<Announcement> read_announcements(const std::filesystem::path& channel) {
  const std::string text = read_text(channel / kAnnouncementsFile);
  std::vector<Announcement> all;
  for (const std::string_view entry : split(text, '\0')) {
    const std::size_t tab = entry.find('\t');
    if (tab == std::string_view::npos) continue;
    const Announcement next{std::string(entry.substr(0, tab)), std::string(entry.substr(tab + 1))};
    std::erase(all, next);
    all.push_back(next);
  }
  return all;
}

}  // namespace stepscope::system
