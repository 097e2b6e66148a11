// The one list of record types. To add a type, give it the next number in RecordType, define it in
// store/records/, and list it here. The build then fails until steps/assembler says what it means.
#pragma once

#include <tuple>
#include <utility>

#include "store/records/device.hpp"
#include "store/records/job.hpp"
#include "store/records/memory.hpp"
#include "store/records/process.hpp"
#include "store/records/stack.hpp"
#include "store/records/step.hpp"

namespace stepscope::store {

/// One record of each type, in the order of their numbers.
using Records = std::tuple<Note, PhaseName, SeriesGroup, Values, Step, Amendment, Span, Mark,
                           Memory, LargestBlocks, Sample, Position, Traits, ScannedModules,
                           ScannedMemory, CollectiveKind, Collectives, Device, AllocatorState,
                           DeviceSample, DeviceMemoryBegins, Processor, UnknownFlops, JobWindow,
                           Settled, CodeLine, StackNode, StackSample, LoaderSample>;

/// Decodes records of any type, and hands each to the visitor's overload for that type.
class RecordDispatcher {
 public:
  /// False if the record is malformed. A type from a later release is passed over.
  template <class Visit>
  bool dispatch(const RawRecord& raw, Visit visit) {
    return dispatch(raw, visit, std::make_index_sequence<std::tuple_size_v<Records>>());
  }

 private:
  template <class Visit, std::size_t... kIndex>
  bool dispatch(const RawRecord& raw, Visit visit, std::index_sequence<kIndex...> /*all*/) {
    static_assert(RecordType{sizeof...(kIndex) + 1} == RecordType::end, "a type is not listed");
    static_assert(((std::tuple_element_t<kIndex, Records>::kType == RecordType{kIndex + 1}) && ...),
                  "a type has the wrong number, or is listed out of order");
    static constexpr std::array kDecoders = {&decode<kIndex, Visit>...};
    return raw.type - 1 >= kDecoders.size() || kDecoders[raw.type - 1](raw, decoded_, visit);
  }

  template <std::size_t kIndex, class Visit>
  static bool decode(const RawRecord& raw, Records& decoded, Visit visit) {
    if (!raw.into(std::get<kIndex>(decoded))) return false;
    visit(std::get<kIndex>(decoded));
    return true;
  }

  Records decoded_;  ///< Used again and again, so that decoding a list seldom allocates.
};

}  // namespace stepscope::store
