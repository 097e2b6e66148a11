#include "store/ring.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>

#include "base/file.hpp"
#include "base/limits.hpp"

namespace stepscope::store {
namespace {

constexpr std::array<char, 8> kRingMagic = {'s', 's', 'r', 'i', 'n', 'g', '\n', 1};
constexpr std::size_t kHeaderBytes = 4096;
constexpr auto kRelaxed = std::memory_order_relaxed;

// Passing this limit raises SIGXFSZ, which would end the process.
bool within_file_size_limit(std::size_t size) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur >= size;
}

// The space is reserved first: a store into a sparse mapping on a full disk raises SIGBUS.
// The file's mode is read-only to keep a stray `>` from truncating it, which would do the same.
void* map_new_file(const std::filesystem::path& path, std::size_t size) {
  if (path.empty() || !within_file_size_limit(size)) return MAP_FAILED;
  const File file = File::create(path, O_RDWR, 0444);
  if (!file) return MAP_FAILED;
  int error = EINTR;
  while (error == EINTR) error = ::posix_fallocate(file.fd(), 0, static_cast<off_t>(size));
  void* memory = MAP_FAILED;
  if (error == 0) memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd(), 0);
  if (memory == MAP_FAILED) ::unlink(path.c_str());
  return memory;
}

std::pair<std::string_view, std::string_view> wrapped(std::string_view data, std::size_t capacity,
                                                      std::uint64_t begin, std::uint64_t end) {
  const std::string_view first = data.substr(begin % capacity, end - begin);
  return {first, data.substr(0, end - begin - first.size())};
}

}  // namespace

void LivePosition::set_batch_shape(std::span<const std::int64_t> shape) {
  const std::size_t count = std::min(shape.size(), kMaxDimensions);
  for (std::size_t i = 0; i < count; ++i) batch_shape[i].store(shape[i], kRelaxed);
  dimensions.store(static_cast<std::int64_t>(count), kRelaxed);
}

Position LivePosition::load() const {
  Position position{step.load(kRelaxed), static_cast<PhaseId>(phase.load(kRelaxed)),
                    since_ns.load(kRelaxed), micro_batch.load(kRelaxed)};
  const auto count = std::min(static_cast<std::size_t>(dimensions.load(kRelaxed)), kMaxDimensions);
  for (std::size_t i = 0; i < count; ++i) {
    position.batch_shape.push_back(batch_shape[i].load(kRelaxed));
  }
  return position;
}

Ring::Ring(const std::filesystem::path& path, std::size_t capacity)
    : path_(path), capacity_(capacity) {
  const std::size_t size = kHeaderBytes + capacity;
  void* memory = map_new_file(path, size);
  if (memory == MAP_FAILED) {
    is_mapped_ = false;
    memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
  }
  header_ = new (memory) RingHeader{};
  header_->capacity = capacity;
  header_->position.phase = id_of(Phase::startup);
  header_->magic = kRingMagic;
  data_ = static_cast<char*>(memory) + kHeaderBytes;
}

Ring::~Ring() { ::munmap(header_, kHeaderBytes + capacity_); }

std::pair<std::string_view, std::string_view> Ring::view(std::uint64_t begin,
                                                         std::uint64_t end) const {
  return wrapped({data_, capacity_}, capacity_, begin, end);
}

void Ring::rename(const std::filesystem::path& path) {
  const std::scoped_lock lock(path_mutex_);
  if (is_mapped() && ::rename(path_.c_str(), path.c_str()) == 0) path_ = path;
}

void Ring::remove_file() const {
  const std::scoped_lock lock(path_mutex_);
  if (is_mapped()) ::unlink(path_.c_str());
}

void Ring::discard() const {
  [[maybe_unused]] const void* fresh =
      ::mmap(header_, kHeaderBytes + capacity_, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

std::optional<RingSnapshot> RingSnapshot::read(const std::filesystem::path& path) {
  const File file = File::open_to_read(path);
  if (!file) return std::nullopt;
  std::string bytes;
  file.read(0, sizeof(RingHeader), bytes);
  if (bytes.size() < sizeof(RingHeader)) return std::nullopt;
  RingHeader header{};
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
  if (header.magic != kRingMagic || header.capacity == 0 || header.capacity > kMaxBlockBytes) {
    return std::nullopt;
  }
  RingSnapshot snapshot;
  snapshot.capacity_ = header.capacity;
  snapshot.head_ = header.head;
  snapshot.dropped_records_ = header.dropped_records;
  snapshot.position_ = header.position.load();
  const std::size_t used = std::min(snapshot.head_, snapshot.capacity_);
  file.read(kHeaderBytes, used, snapshot.data_);
  if (snapshot.data_.size() < used) return std::nullopt;
  return snapshot;
}

std::optional<std::vector<char>> RingSnapshot::stream_from(std::uint64_t offset) const {
  if (offset >= head_) return std::vector<char>();
  if (head_ - offset > capacity_) return std::nullopt;
  const auto [first, second] = wrapped(data_, capacity_, offset, head_);
  std::vector<char> stream(head_ - offset);
  std::ranges::copy(second, std::ranges::copy(first, stream.begin()).out);
  return stream;
}

}  // namespace stepscope::store
