#include "store/flops_records.hpp"

#include <cmath>

namespace stepscope::store {
namespace {

template <class Record>
bool replace(Record& kept, const RawRecord& raw) {
  if (!raw.is<Record>()) return true;
  std::optional<Record> record = raw.as<Record>();
  if (record) kept = std::move(*record);
  return record.has_value();
}

}  // namespace

void encode(std::string& body, const Processor& record) {
  append_text(body, record.device);
  append_text(body, record.precision);
  append_word(body, record.given_peak);
}

void decode(Cursor& body, Processor& record) {
  record.device = body.text();
  record.precision = body.text();
  if (body.rest().size() < sizeof(double)) return body.fail();
  record.given_peak = load_word<double>(&body.rest().front());
  if (!std::isfinite(record.given_peak) || record.given_peak < 0) body.fail();
}

void encode(std::string& body, const UnknownFlops& record) { append_text(body, record.why); }

void decode(Cursor& body, UnknownFlops& record) { record.why = body.text(); }

bool FlopsLog::add(const RawRecord& raw) {
  return replace(processor, raw) && replace(unknown, raw);
}

}  // namespace stepscope::store
