#include "record/late_values.hpp"

#include <fcntl.h>

#include "store/blocks.hpp"

namespace stepscope::record {

bool append_late_values(const store::LogFile& log, std::int64_t step, std::int64_t time_ns,
                        const std::map<std::string, double>& values) {
  std::string records;
  for (const auto& [name, value] : values) {
    if (name.size() > kMaxNameBytes) continue;
    // Nothing can use the log's own groups any more, so one is defined again for each name.
    store::append_record(records, store::SeriesGroup{0, {name}});
    std::string bytes;
    append_word(bytes, value);
    store::append_record(records, store::Values{0, step, time_ns / 1000, bytes});
  }
  std::string block;
  store::append_block(block, store::kOutsideStream, records);
  const File file(::open(log.path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  std::string_view unwritten = block;
  return file && records.size() <= kMaxBlockBytes && file.write(unwritten);
}

}  // namespace stepscope::record
