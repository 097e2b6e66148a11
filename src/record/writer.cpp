#include "record/writer.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "store/blocks.hpp"

namespace stepscope::record {
namespace {

using namespace std::chrono_literals;

// A mapped ring survives a kill, so only readers on other hosts wait for its timer.
constexpr auto kMappedRingPeriod = 500ms;
constexpr auto kMemoryRingPeriod = 50ms;

}  // namespace

// Not through stdio, whose lock a thread that was interrupted or forked away may hold.
void warn(const std::string& message) {
  const std::string line = "stepscope: " + message + "\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

Writer::Writer(store::File file, std::filesystem::path path, std::unique_ptr<store::Ring> ring,
               AttemptClock clock)
    : file_(std::move(file)),
      path_(std::move(path)),
      ring_(std::move(ring)),
      clock_(clock),
      termination_(std::in_place, bell_) {}

void Writer::warn_once(const std::string& cause) {
  if (warned_.exchange(true)) return;
  warn("cannot write " + path_.string() + ": " + cause +
       ". Training goes on; records that do not fit in memory are dropped and counted.");
}

void Writer::open(std::string_view records) {
  pending_bytes_ = store::preamble();
  store::append_block(pending_bytes_, store::kOutsideStream, records);
  pending_ = {pending_bytes_};
  write_pending();
}

void Writer::stop(std::string last_records) {
  last_records_ = std::move(last_records);
  stopping_ = true;
  wake();
}

void Writer::run() {
  const auto period = ring_->is_mapped() ? kMappedRingPeriod : kMemoryRingPeriod;
  while (!stopping_) {
    bell_.wait(period);
    if (termination_ && termination_->signalled()) record_termination();
    write_ring();
  }
  complete_ = write_ring() && write_outside_stream(last_records_);
  if (complete_) ring_->remove_file();
  ring_->discard();
  file_ = {};
  termination_.reset();
  stopped_.ring();
}

// Writing on would succeed and be lost. Only a local filesystem's answer is trusted.
void Writer::notice_tampering() {
  struct stat status{};
  if (!ring_->is_mapped() || ::fstat(file_.fd(), &status) != 0) return;
  if (status.st_nlink == 0 || status.st_size < size_seen_) {
    warn_once(status.st_nlink == 0 ? "it was deleted" : "it was truncated");
    file_ = {};
  }
}

bool Writer::write_pending() {
  if (file_) notice_tampering();
  if (!file_) return false;
  for (; !pending_.empty(); pending_.pop_front()) {
    if (!file_.write(pending_.front())) {
      warn_once(store::describe_errno(errno));
      return false;
    }
  }
  size_seen_ = ::lseek(file_.fd(), 0, SEEK_CUR);
  tail_.store(pending_end_, std::memory_order_release);
  return true;
}

bool Writer::write_ring() {
  if (!write_pending()) return false;
  const std::uint64_t begin = pending_end_;
  pending_end_ = ring_->header().head.load(std::memory_order_acquire);
  if (pending_end_ == begin) return true;
  const auto [first, second] = ring_->view(begin, pending_end_);
  pending_bytes_ = store::block_header(begin, first, second);
  pending_ = {pending_bytes_, first, second};
  return write_pending();
}

bool Writer::write_outside_stream(std::string_view records) {
  if (records.empty()) return true;
  pending_bytes_.clear();
  store::append_block(pending_bytes_, store::kOutsideStream, records);
  pending_ = {pending_bytes_};
  return write_pending();
}

// These records go around the ring: the interrupted thread may hold the producers' lock.
void Writer::record_termination() {
  const store::RingHeader& header = ring_->header();
  std::string records;
  store::append_record(records, header.position.load());
  store::append_record(records,
                       store::to_note(store::EndNote{Status::terminated, "SIGTERM", clock_.now_ns(),
                                                     header.dropped_records}));
  if (write_ring() && write_outside_stream(records)) ring_->remove_file();
  if (termination_) termination_->acknowledge();
}

}  // namespace stepscope::record
