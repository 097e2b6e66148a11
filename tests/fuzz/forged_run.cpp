#include "fuzz/forged_run.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <string>

#include "store/blocks.hpp"
#include "store/layout.hpp"
#include "store/records.hpp"

namespace stepscope::fuzz {
namespace {

constexpr std::string_view kSeparator = "\n--\n";

void save(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string_view take_until(std::string_view separator, std::string_view& text) {
  const std::string_view front = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(front.size() + separator.size(), text.size()));
  return front;
}

struct ForgedProcess {
  std::string log = store::preamble();
  std::string stream;
  std::string ring;
  std::size_t written = 0;
  bool is_used = false;

  void end_block() {
    store::append_block(log, written, std::string_view(stream).substr(written));
    written = stream.size();
  }

  void make_ring(std::string_view words) {
    constexpr std::size_t kHeaderBytes = 4096;
    constexpr std::uint64_t kCapacity = 1024;
    ring = "ssring\n\x01";
    append_word(ring, kCapacity);
    append_word(ring, std::uint64_t{stream.size()});
    ring.resize(kHeaderBytes + kCapacity);
    // From the fourth word on, and round to the capacity and the head last.
    for (std::size_t i = 0; i < words.size(); ++i) ring[8 + (16 + i) % 112] = words[i];
    for (std::size_t i = 0; i < stream.size(); ++i) ring[kHeaderBytes + i % kCapacity] = stream[i];
  }

  void add(Piece kind, std::string_view bytes) {
    is_used = true;
    switch (kind) {
      case Piece::record:
        if (bytes.empty()) break;
        append_varint(stream, static_cast<unsigned char>(bytes.front()));
        append_text(stream, bytes.substr(1));
        break;
      case Piece::note: {
        const std::string_view name = take_until(" ", bytes);
        store::append_record(stream, store::Note{std::string(name), std::string(bytes)});
        break;
      }
      case Piece::records:
        stream += bytes;
        break;
      case Piece::block_end:
        end_block();
        log += bytes;
        break;
      case Piece::torn_block:
        end_block();
        log.resize(log.size() - std::min(bytes.size(), log.size()));
        break;
      case Piece::ring:
        make_ring(bytes);
        break;
      default:
        log = bytes;
    }
  }
};

void save_launch(const std::filesystem::path& run, std::string_view json) {
  std::string record;
  store::append_record(record, store::Note{"launch", std::string(json)});
  std::string log = store::preamble();
  store::append_block(log, store::kOutsideStream, record);
  save(store::launch_log_path(run, "forged"), log);
}

}  // namespace

void forge_run(std::string_view input, const std::filesystem::path& run) {
  std::filesystem::remove_all(run);
  std::filesystem::create_directories(run);
  std::array<ForgedProcess, 4> processes;
  while (!input.empty()) {
    const std::string_view piece = take_until(kSeparator, input);
    if (piece.empty()) continue;
    const auto tag = static_cast<unsigned char>(piece.front());
    const auto kind = static_cast<Piece>(tag % 8);
    if (kind == Piece::launch) {
      save_launch(run, piece.substr(1));
    } else {
      processes[tag / 8U % processes.size()].add(kind, piece.substr(1));
    }
  }
  for (int number = 0; ForgedProcess& process : processes) {
    const std::filesystem::path log = store::log_path(run, 1 + number / 2, number % 2);
    ++number;
    if (!process.is_used) continue;
    if (!process.ring.empty()) {
      save(store::ring_path_of(log), process.ring);
    } else if (process.written < process.stream.size()) {
      process.end_block();
    }
    save(log, process.log);
  }
}

}  // namespace stepscope::fuzz
