// Turns any bytes into a run's files. Checksums and lengths are computed here, so that a mutated
// input still reaches the decoders. seeds.py writes real runs in this form.
//
//   input = piece | "\n--\n" | piece | ...
//   piece = kind + 8 * process (one byte) | bytes
//
// The processes are ranks 0 and 1 of attempts 1 and 2. The kinds are those of Piece.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace stepscope::fuzz {

enum class Piece : std::uint8_t {
  record,       ///< Its type in one byte, and its body.
  note,         ///< Its kind, a space, and its JSON.
  records,      ///< Framed already, or not at all.
  block_end,    ///< Moves the records so far to the log, as one block. Then come raw bytes.
  torn_block,   ///< The same, less as many bytes as the piece has.
  ring,         ///< Puts the records so far in a ring. The bytes overwrite its header's words.
  launch,       ///< The JSON of a launch's log.
  replace_log,  ///< The whole file.
};

/// Replaces the directory `run`.
void forge_run(std::string_view input, const std::filesystem::path& run);

}  // namespace stepscope::fuzz
