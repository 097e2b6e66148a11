#include "system/filesystem.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>

namespace stepscope::system {

bool is_safe_to_map(const std::filesystem::path& directory) {
  struct statfs filesystem{};
  if (::statfs(directory.c_str(), &filesystem) != 0) return false;
  const auto type = filesystem.f_type;
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == TMPFS_MAGIC ||
         type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace stepscope::system
